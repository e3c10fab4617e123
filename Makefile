PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements.txt -e .
	touch $@

$(VENV)/developing: $(VENV)/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python -c requirements.txt -e '.[dev,tensorboard,wandb]'
	touch $@

demo: install
	$(BIN)/python train.py --config=configs/demo.py --workdir=runs/demo
	$(BIN)/python eval.py --model runs/demo pretrained kriging
	$(BIN)/rme drive --out=runs/drive --overwrite
	$(BIN)/rme predict runs/drive/survey.csv --buildings=runs/drive/buildings.geojson --sites=runs/drive/sites.csv \
		--out=runs/coverage --overwrite

test: $(VENV)/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n 2 --dist loadfile
