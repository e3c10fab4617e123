// Fills Bokeh's empty glyphs with the chosen layer, transmitter and view. A user's text only ever becomes textContent.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const VIEWS = {
  coverage: "Pass and fail", signal: "Signal", chance: "Chance of passing", deviation: "Standard deviation",
  server: "Best server", overlap: "Overlap", before: "Pass and fail, before", change: "Change", verdict: "Change beyond chance",
};
const EARTH_M = 6378137, BLANK = -32768;
let plot, layer, sheet, picked;

const glyph = (name) => plot.document.get_model_by_name(name);
const classOf = (style, value) => style.edges.findLastIndex((edge) => value >= edge) + 1;
const latitude = (y) => Math.atan(Math.sinh(y / EARTH_M));
const box = ([west, south, east, north]) => ({ x: west, y: south, w: east - west, h: north - south });

function fill(name, rows) {
  const source = glyph(name).data_source;
  source.data = Object.fromEntries(Object.keys(source.data).map((key) => [key, rows.map((row) => row[key])]));
}

function offer(select, options, wanted = select.value) {
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => value === wanted)) select.value = wanted;
  select.parentElement.hidden = options.length < 2;
}

async function unpack(band) {
  const bytes = Uint8Array.from(atob(band.data), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const values = new Int16Array(await new Response(stream).arrayBuffer());
  for (let index = 1; index < values.length; index++) values[index] += values[index - 1];
  band.values = values;
}

function frame([west, south, east, north], margin = 1) {
  const { clientWidth, clientHeight } = $("map");
  if (!clientWidth) return;
  const half = (margin * Math.max((east - west) / clientWidth, (north - south) / clientHeight)) / 2;
  plot.x_range.setv({ start: (west + east) / 2 - half * clientWidth, end: (west + east) / 2 + half * clientWidth });
  plot.y_range.setv({ start: (south + north) / 2 - half * clientHeight, end: (south + north) / 2 + half * clientHeight });
}

const seen = () => [plot.x_range.start, plot.y_range.start, plot.x_range.end, plot.y_range.end];

function drawScale() {
  const [west, south, east] = seen();
  const pixel = ((east - west) / $("map").clientWidth) * (data.onEarth ? Math.cos(latitude(south)) : 1);
  const power = 10 ** Math.floor(Math.log10(150 * pixel));
  const metres = power * [5, 2, 1].find((step) => step * power <= 150 * pixel);
  $("scale").style.width = `${metres / pixel}px`;
  $("scale").textContent = metres >= 1000 ? `${metres / 1000} km` : `${+metres.toPrecision(1)} m`;
}

function chooseLayer(index) {
  const before = layer;
  [layer, picked] = [data.layers[index], undefined];
  const distinct = (layers, key) => [...new Set(layers.map((each) => each[key]))].map((text) => [text, text]);
  offer($("network"), distinct(data.layers, "network"), layer.network);
  const floors = distinct(data.layers.filter((each) => each.network === layer.network), "floor");
  offer($("floor"), floors.sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true })), layer.floor);
  const sites = Object.entries(layer.sites).filter(([, site]) => site.bands);
  offer($("transmitter"), [["", "Best server"], ...sites.map(([key, site]) => [key, site.label])], "");
  document.querySelectorAll(".layer").forEach((section, number) => section.classList.toggle("shown", number === index));
  const backdrop = data.backdrops[layer.backdrop];
  for (const name of ["under", "over"]) fill(name, backdrop?.[name] ? [{ url: backdrop[name], ...box(backdrop.bounds) }] : []);
  for (const name of ["next", "nextRanks"]) fill(name, layer.next.map(([x, y], rank) => ({ x, y, text: `${rank + 1}` })));
  if (!before || before.backdrop !== layer.backdrop) frame(layer.frame);
  return draw();
}

async function draw() {
  const chosen = layer.sites[$("transmitter").value] ?? layer;
  await Promise.all(Object.values(chosen.bands).filter((band) => !band.values).map(unpack));
  if (chosen !== (layer.sites[$("transmitter").value] ?? layer)) return; // the reader has chosen again
  sheet = chosen;
  const judged = (name) => layer.judged || !["coverage", "before"].includes(name);
  offer($("view"), Object.entries(VIEWS).filter(([name]) => name in sheet.bands && judged(name)));
  const view = $("view").value, style = layer.styles[view], { values, scale } = sheet.bands[view];
  const rgba = style.colours.map((hex) => Uint8Array.from([1, 3, 5], (at) => parseInt(hex.slice(at, at + 2), 16)));
  const colours = rgba.map((rgb) => new Uint32Array(Uint8Array.of(...rgb, 255).buffer)[0]);
  const image = new data.Image(values.length, sheet.shape), classes = new Map();
  values.forEach((value, index) => {
    if (value === BLANK) return;
    if (!classes.has(value)) classes.set(value, classOf(style, value / scale));
    image[index] = colours[classes.get(value)];
  });
  fill("map", [{ image, ...box(sheet.bounds) }]);
  $("title").textContent = style.title;
  $("legend").replaceChildren(...style.labels.map((label, index) => {
    const row = document.createElement("div"), swatch = document.createElement("i");
    swatch.style.background = style.colours[index];
    row.append(swatch, label);
    return row;
  }));
  drawReadings(view);
  drawSites();
  drawHoles();
  document.body.dataset.drawn = `${data.layers.indexOf(layer)} ${$("transmitter").value} ${view}`;
}

function drawReadings(view) {
  const { x, y, db } = sheet.readings, { coverage, signal } = layer.styles, dense = x.length > 1000;
  const colour = (level) => {
    if (level === null) return coverage.colours.at(-1);
    if (view === "coverage") return coverage.colours[classOf({ edges: layer.steps }, level)];
    return view === "signal" ? signal.colours[classOf(signal, level)] : "#1c243080";
  };
  fill("readings", db.map((level, at) => ({ x: x[at], y: y[at], colour: colour(level), size: dense ? 3.5 : 7, rim: dense ? 0.3 : 0.7 })));
}

function drawSites() {
  const sites = sheet === layer ? Object.values(layer.sites).filter((site) => site.leading || site.listed) : [sheet];
  const marks = [], links = [], beams = [];
  for (const { at, listed, seems, label } of sites.filter((site) => site.at)) {
    const [x, y] = at, azimuth = listed?.azimuth_deg ?? null;
    marks.push({ x, y, marker: listed ? "circle_dot" : "star", colour: seems ? "#ff3b30" : "#ffd400", label });
    if (azimuth !== null) beams.push({ x, y, angle: ((90 - azimuth) * Math.PI) / 180 });
    if (seems) {
      marks.push({ x: seems[0], y: seems[1], marker: "star", colour: "#ff3b30", label: `${label}, by the readings` });
      links.push({ xs: [at[0], seems[0]], ys: [at[1], seems[1]] });
    }
  }
  fill("sites", (data.marks = marks));
  fill("links", links);
  fill("beams", beams);
}

function drawHoles() {
  const holes = sheet === layer ? layer.holes : [];
  fill("holes", holes.flatMap((hole) => hole.rings.map(([xs, ys]) => ({ xs, ys, width: hole === picked ? 3 : 0.7 }))));
  const ranks = holes.map((hole, rank) => ({ x: hole.at[0], y: hole.at[1], text: `${rank + 1}` }));
  fill("ranks", ranks.filter((_, rank) => rank < 10 || holes[rank] === picked));
}

function readOut(event) {
  const { left, top, width, height } = $("map").getBoundingClientRect(), [west, south, east, north] = seen();
  const x = west + ((event.clientX - left) / width) * (east - west), y = north - ((event.clientY - top) / height) * (north - south);
  const parts = [];
  if (layer.units) {
    const [u, v] = [x - layer.units.origin[0], y - layer.units.origin[1]], powers = [1, u, v, u * u, u * v, v * v];
    const [own, other] = layer.units.terms.map((terms) => terms.reduce((sum, term, at) => sum + term * powers[at], 0).toFixed(1));
    parts.push(`x ${own}, y ${other}`);
  }
  if (data.onEarth) parts.push([latitude(y), x / EARTH_M].map((angle) => ((angle * 180) / Math.PI).toFixed(6)).join(", "));
  const area = box(sheet.bounds), [rows, columns] = sheet.shape;
  const row = Math.floor(((area.y + area.h - y) / area.h) * rows), column = Math.floor(((x - area.x) / area.w) * columns);
  const value = (name) => {
    const band = sheet.bands[name], whole = column >= 0 && column < columns ? band?.values[row * columns + column] : undefined;
    return whole === undefined || whole === BLANK ? null : whole / band.scale;
  };
  const label = (name) => layer.styles[name].labels[classOf(layer.styles[name], value(name))];
  const words = {
    signal: (db) => `${db.toFixed(1)} ${layer.unit} ± ${value("deviation").toFixed(1)} dB`,
    coverage: () => label("coverage").replace(/: (?!no).*/, ""),
    chance: (percent) => `${percent}% chance of passing`,
    server: () => `best server ${label("server")}`,
    overlap: (count) => `${count} within 6 dB`,
    change: (db) => `changed by ${db.toFixed(1)} dB (${label("verdict")})`,
  };
  for (const [name, say] of Object.entries(words)) if (value(name) !== null) parts.push(say(value(name)));
  if (value("signal") !== null && value("coverage") === null) parts.push("outside the surveyed area");
  const near = (mark) => Math.hypot(mark.x - x, mark.y - y) < (10 * (east - west)) / width;
  if (glyph("sites").visible) parts.push(...data.marks.filter(near).slice(0, 4).map((mark) => `transmitter ${mark.label}`));
  $("pointer").textContent = parts.join(" · ");
}

async function follow(row) {
  if (row.dataset.layer) return chooseLayer(+row.dataset.layer);
  document.querySelector("tr.picked")?.classList.remove("picked");
  row.classList.add("picked");
  picked = layer.holes[row.dataset.hole];
  const site = layer.sites[row.dataset.site], patch = layer.changed[row.dataset.changed];
  $("transmitter").value = site?.bands ? row.dataset.site : "";
  await draw();
  if (patch) $("view").value = "verdict";
  const [west, south, east, north] = picked?.bounds ?? patch ?? site?.bounds ?? layer.frame;
  const least = (layer.frame[2] - layer.frame[0]) / 30;
  frame([west - least, south - least, east + least, north + least], 1.1);
  $("explorer").scrollIntoView({ block: "nearest" });
  return draw();
}

async function start() {
  document.body.classList.add("live");
  plot = (await Bokeh.embed.embed_item(data.plot, "map")).roots[0].model;
  data.Image = glyph("map").data_source.data.image[0].constructor; // Bokeh's array of pixels, with a shape
  plot.x_range.change.connect(drawScale);
  await chooseLayer(0);

  const pick = () => {
    const network = data.layers.filter((each) => each.network === $("network").value);
    return chooseLayer(data.layers.indexOf(network.find((each) => each.floor === $("floor").value) ?? network[0]));
  };
  $("network").onchange = $("floor").onchange = pick;
  $("transmitter").onchange = $("view").onchange = draw;
  $("opacity").oninput = () => (glyph("map").glyph.global_alpha = +$("opacity").value);
  $("opacity").oninput();
  $("in").onclick = () => frame(seen(), 0.5);
  $("out").onclick = () => frame(seen(), 2);
  $("all").onclick = () => frame(layer.frame);
  $("map").onpointermove = $("map").onpointerdown = readOut;
  $("base")?.addEventListener("change", ({ target }) => {
    for (const { value } of target.options) if (value) glyph(value).visible = value === target.value;
  });
  for (const tick of document.querySelectorAll("[data-glyphs]")) {
    tick.onchange = () => tick.dataset.glyphs.split(" ").forEach((name) => (glyph(name).visible = tick.checked));
    tick.onchange();
  }
  for (const row of document.querySelectorAll("tr[tabindex]")) {
    row.onclick = () => follow(row);
    row.onkeydown = ({ key }) => key === "Enter" && follow(row);
  }
  new ResizeObserver(() => frame(seen())).observe($("map"));
}

start().catch((error) => {
  document.body.classList.remove("live"); // which leaves the pictures that are printed
  throw error;
});
