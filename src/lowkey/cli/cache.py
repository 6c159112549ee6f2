"""`lowkey cache`."""

import json
from typing import Annotated

import typer

from lowkey import console
from lowkey.cli.flags import AsJson
from lowkey.files import cache_folder


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove all that no running job is using.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the place, size and limit of the cache of decoded images, features and downloads."""
    from lowkey.data.eviction import entries, evict, size_limit, size_text

    limit = size_limit()
    if clear:
        removed = sum(entry.size for entry in entries() if evict(entry.path))
        console.note(f"Removed {size_text(removed)}.")
    kinds: dict[str, int] = {}
    in_use = 0
    for entry in entries():
        kinds[entry.path.parent.name] = kinds.get(entry.path.parent.name, 0) + entry.size
        in_use += entry.size * entry.in_use
    place, size = str(cache_folder().resolve()), sum(kinds.values())
    if as_json:
        found = {"path": place, "size": size, "limit": limit, "in_use": in_use, "kinds": kinds}
        print(json.dumps(found, indent=2))
        return
    console.say(f"Place: {place} (LOWKEY_CACHE changes it)")
    console.say(f"Limit: {size_text(limit)} (LOWKEY_CACHE_LIMIT changes it)")
    console.say(f"Size:  {size_text(size)}, of which running jobs are using {size_text(in_use)}")
    for kind, part in sorted(kinds.items()):
        console.say(f"  {kind}: {size_text(part)}")
