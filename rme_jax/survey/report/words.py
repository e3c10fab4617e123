"""A summary in words, as the command prints it."""

from typing import Any

KINDS = {
    "single": "one transmitter",
    "serving": "the serving cell alone, so the others are taken to be weaker there",
    "scans": "scans, so a transmitter that they lack is taken to be weak there",
    "walks": "separate walks or thinned scans, so a transmitter's absence says nothing",
}
_LISTED = 20  # phones of each layer, and sites of all


def describe(summary: dict[str, Any]) -> list[str]:
    """What was read, what became of the rows, and how good each map is."""
    rows, columns = summary["rows"], summary["columns"]
    roles = (
        f"{role.replace('_', ' ')} {names if isinstance(names, str) else ', '.join(names[:8])}"
        for role, names in columns.items()
        if names
    )
    lines = [
        f"columns: {'; '.join(roles)}",
        *(f"  {note}" for note in summary["notes"]),
        f"rows: {rows['read']:,} read, {sum(rows['dropped'].values()):,} dropped, {rows['exact_repeats']:,} exact "
        f"repeats, {rows['used']:,} used and merged into {rows['places']:,} places",
        *(f"  {count:,} dropped: {reason}" for reason, count in rows["dropped"].items()),
    ]
    counts = {
        "not_heard": "with no service: taken as too weak to hear",
        "drifted_into_buildings": "just inside a building: taken as GPS drift",
        "deep_in_buildings": "deep inside a building: used, though only outdoors is mapped",
        "rare_transmitters": "of the transmitters skipped: heard too rarely for a map",
    }
    lines += [f"  {rows[key]:,} {meaning}" for key, meaning in counts.items() if rows[key]]
    for layer in summary["layers"]:
        sites = [site for site in summary["sites"] if site["layer"] == layer["name"]]
        own = _layer(layer, sites, max(_LISTED // len(summary["layers"]), 3))
        lines += [f"{layer['name']}:", *(f"  {line}" for line in own)] if len(summary["layers"]) > 1 else own
    if silent := [site["name"] for site in summary["sites_not_heard"]]:
        lines.append(f"listed within the map, but never heard: {', '.join(silent[:8])}{', ...' * (len(silent) > 8)}")
    if missing := summary["layers_not_compared"]:
        lines.append(f"in the earlier survey, but missing here or with no area in common: {'; '.join(missing)}")
    return lines


def percent(share: float) -> str:
    """All and none are said only when they are true.

    >>> percent(0.9991), percent(1.0), percent(0.001), percent(0.154)
    ('>99%', '100%', '<1%', '15%')
    """
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def area_of(km2: float) -> str:
    """An area in the unit that suits it.

    >>> area_of(0.1694), area_of(0.00095)
    ('0.169 km2', '950 m2')
    """
    if 0 < km2 < 1e-5:
        return f"{km2 * 1e6:.2g} m2"
    return f"{km2 * 1e6:,.0f} m2" if km2 < 0.1 else f"{km2:.3g} km2" if km2 < 100 else f"{km2:,.0f} km2"


def _layer(layer: dict[str, Any], sites: list[dict[str, Any]], most: int) -> list[str]:
    lines = [f"log: {KINDS[layer['log']]}"]
    for device in layer["devices"][:_LISTED]:
        if not device["reference"]:
            db = device["offset_db"]
            offset = f"unknown, as no route links it to {layer['reference_device']}" if db is None else f"{db:+.1f} dB"
            lines.append(f"offset of {device['name']}: {offset}")
    for site in sorted(sorted(sites, key=lambda site: -site["places"])[:most], key=lambda site: site["number"]):
        name = f"radio cell {site['name']}" if site["name"] else "map"
        floor = "" if site["noise_floor_db"] is None else f", noise floor at {site['noise_floor_db']:.0f} dB"
        places = f"{site['places']:,} {'place' if site['places'] == 1 else 'places'}"
        lines.append(f"{name}: {places}{floor}, {_error(site['validation'])}")
    if len(sites) > most:
        lines.append(f"and {len(sites) - most:,} more radio cells")
    for site in [site for site in sites if site["listed"] and site["listed"]["misplaced"]][:_LISTED]:
        lines.append(f"the readings place {site['name']} {site['listed']['apart_m']:,.0f} m from where it is listed")
    if layer["best_server_validation"]:
        lines.append(f"best server: {_error(layer['best_server_validation'])}")
    area, unit = area_of(layer["area_km2"]), layer["unit"]
    if layer["share_above"] is None:
        lines.append(f"coverage: no pass or fail for these {area} of {layer['quantity']} without --threshold_db")
    else:
        lines.append(
            f"coverage: {percent(layer['share_above'])} of {area} is at or above {layer['threshold_db']:g} {unit} "
            f"({layer['quantity']}{'; assumed, as the log names no technology: see --threshold_db' * layer['assumed']})"
        )
    if layer["share_not_heard"] >= 0.005:
        lines.append(
            f"  in {layer['share_not_heard']:.0%} of it the signal is too weak to hear, which never counts as covered"
        )
    if layer["holes"]:
        lines.append(f"holes: {layer['hole_count']:,}, the largest {area_of(layer['holes'][0]['area_m2'] / 1e6)}")
    if change := layer["change"]:
        lines.append(
            f"against {change['against']}: of {area_of(change['area_km2'])} in common, "
            f"{percent(change['share_better'])} is better and {percent(change['share_worse'])} worse beyond chance; "
            f"holes closed: {change['closed_count']}, opened: {change['opened_count']}"
        )
        if change["phone_db"] is None:
            lines.append("  the surveys share no phone, so a change must also exceed what phones differ by")
    return lines


def _error(checked: dict[str, Any] | None) -> str:
    if not checked:
        return "not cross-validated"
    return f"error on held-out blocks {checked['rmse_db']:.1f} dB (kriging {checked['kriging_rmse_db']:.1f} dB)"
