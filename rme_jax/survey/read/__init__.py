"""Read a survey's inputs: logs, lists of sites and points, building footprints, floor plans and earlier results.

A log goes through `formats` (cells of text), `entries` (a row for each reading, from the columns that `names`,
`positions`, `signals` and `labels` recognise) and `log` (all files as one survey). docs/logs.md states the rules.
"""
