"""Finds the loads that a Triton kernel's speed depends on, and what the compiler made of each.

Triton's IR says which source lines load large tiles, and which of those feed a product in a loop. The assembly says
which instructions each line became.
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import PurePath

_VECTOR_BYTES = 16
_LEAST_SHARE = 0.75  # of a line's bytes: a helper's line may also serve a small tile
_AMD_BYTES = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4, "short": 2, "byte": 1}


@dataclass(frozen=True)
class Load:
    place: str
    """The file's name and the line."""
    is_wide: bool
    is_async: bool
    feeds_product_loop: bool


@dataclass
class _Tile:
    place: str
    size: int
    is_lookup: bool
    in_loop: bool
    feeds_product_loop: bool = False


def main_loads(ttir: str, assembly: str, threads: int) -> list[Load]:
    """Leaves out table lookups, and tiles that are small beside the largest or can't fill a vector in every thread."""
    tiles = [tile for tile in _tiles(ttir) if not tile.is_lookup]
    least = max([_VECTOR_BYTES * threads, *(tile.size // 8 for tile in tiles)])
    moved, loads = _bytes_by_place(assembly), []
    for tile in tiles:
        if tile.size >= least:
            counts = moved[tile.place]
            wide, asynchronous = (counts[kind] >= _LEAST_SHARE * counts["all"] for kind in ("wide", "async"))
            loads.append(Load(tile.place, wide, asynchronous, tile.feeds_product_loop))
    return list(dict.fromkeys(loads))


def _tiles(ttir: str) -> list[_Tile]:
    places, tiles = _places(ttir), list[_Tile]()
    sources: dict[str, set[int]] = defaultdict(set)  # the tiles that each value is computed from
    irregular: set[str] = set()  # values in which every lane was loaded or divided on its own
    loops: list[int] = []
    for line in ttir.splitlines():
        found = re.match(r"( +)(?:(%[^=]*) = )?\"?(\w+\.\w+)(.*)", line)
        if found is None:
            continue
        indent, op, rest = len(found[1]), found[3], found[4]
        results, operands = (re.findall(r"%[\w.$-]+", text or "") for text in (found[2], rest))
        loops = [each for each in loops if each < indent]
        inputs = set[int]().union(*(sources[operand] for operand in operands))
        is_irregular = op in ("tt.load", "arith.divsi", "arith.remsi") or not irregular.isdisjoint(operands)
        if op in ("scf.for", "scf.while"):
            loops.append(indent)
        elif op == "tt.load":
            inputs = {len(tiles)}
            place = places.get(re.findall(r"#loc\d*", rest)[-1], "")
            tiles.append(_Tile(place, _tile_bytes(rest), operands[0] in irregular, bool(loops)))
        elif op == "tt.dot":
            for index in sources[operands[0]] | sources[operands[1]]:
                tiles[index].feeds_product_loop |= tiles[index].in_loop
            inputs = set()
        for result in results:
            sources[result] = inputs
            irregular.discard(result)
            if is_irregular and op not in ("tt.broadcast", "tt.splat"):
                irregular.add(result)
    return tiles


def _tile_bytes(load: str) -> int:
    found = re.search(r"tensor<([\dx]+)x!tt\.ptr<\D+(\d+)", load)
    return math.prod(map(int, found[1].split("x"))) * int(found[2]) // 8 if found else 0


def _places(ttir: str) -> dict[str, str]:
    """Each location's innermost source line. An alias comes after those that it refers to."""
    places: dict[str, str] = {}
    for name, text in re.findall(r"^(#loc\d*) = loc\((.*)\)$", ttir, re.MULTILINE):
        if found := re.match(r'"(.*?)":(\d+)', text):
            places[name] = f"{PurePath(found[1]).name}:{found[2]}"
        elif found := re.search(r"#loc\d*", text):
            places[name] = places.get(found[0], "")
    return places


def _bytes_by_place(assembly: str) -> dict[str, Counter[str]]:
    """For PTX or AMD's assembly."""
    files = {
        n: PurePath(name).name
        for n, name in re.findall(r'\.file\s+(\d+)\s+(?:"[^"]*"\s+)??"([^"]*)"\s*$', assembly, re.MULTILINE)
    }
    moved: dict[str, Counter[str]] = defaultdict(Counter)
    place = ""
    for line in assembly.splitlines():
        if found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line):
            place = f"{files.get(found[1])}:{found[2]}"
        elif size := _loaded_bytes(line):
            moved[place].update(
                {"all": size, "wide": size * (size >= _VECTOR_BYTES), "async": size * ("cp.async" in line)}
            )
    return moved


def _loaded_bytes(instruction: str) -> int:
    if found := re.search(r"ld\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", instruction):
        return int(found[1] or 1) * int(found[2]) // 8
    if found := re.search(r"cp\.async\.c[ag]\.shared\.global.*\], (\w+)", instruction):
        return int(found[1], 0)
    if found := re.search(rf"(?:global|buffer)_load_[us]?({'|'.join(_AMD_BYTES)})", instruction):
        return _AMD_BYTES[found[1]]
    return 0
