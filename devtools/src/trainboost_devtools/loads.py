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
    found = _tiles(ttir)
    tiles, lookups = [tile for tile in found if not tile.is_lookup], {tile.place for tile in found if tile.is_lookup}
    least = max([_VECTOR_BYTES * threads, *(tile.size // 8 for tile in tiles)])
    moved, loads = _bytes_by_place(assembly), []
    for tile in tiles:
        if tile.size >= least:
            counts = moved[tile.place]
            # A helper's line may also make lookups, whose instructions can't be told from this tile's.
            expected = min(counts["all"], tile.size // threads) if tile.place in lookups else counts["all"]
            wide, asynchronous = (counts[kind] >= _LEAST_SHARE * expected for kind in ("wide", "async"))
            loads.append(Load(tile.place, wide, asynchronous, tile.feeds_product_loop))
    return list(dict.fromkeys(loads))


def _tiles(ttir: str) -> list[_Tile]:
    places, tiles = _places(ttir), list[_Tile]()
    sources: dict[str, set[int]] = defaultdict(set)  # the tiles that each value is computed from
    irregular: dict[str, set[int]] = defaultdict(set)  # the axes along which a value was loaded or divided
    loops: list[int] = []
    for line in ttir.splitlines():
        found = re.match(r"( +)(?:(%[^=]*) = )?\"?(\w+\.\w+)(.*)", line)
        if found is None:
            continue
        indent, op, rest = len(found[1]), found[3], found[4]
        results, operands = (re.findall(r"%[\w.$-]+", text or "") for text in (found[2], rest))
        loops = [each for each in loops if each < indent]
        inputs = set[int]().union(*(sources[operand] for operand in operands))
        axes, shape = set[int]().union(*(irregular[operand] for operand in operands)), _shape(rest)
        long_axes = {axis for axis, size in enumerate(shape) if size > 1}
        if op in ("scf.for", "scf.while"):
            loops.append(indent)
        elif op == "tt.load":
            inputs = {len(tiles)}
            place = places.get(re.findall(r"#loc\d*", rest)[-1], "")
            tiles.append(
                _Tile(place, math.prod(shape) * _element_bytes(rest), long_axes <= irregular[operands[0]], bool(loops))
            )
        elif op == "tt.dot":
            for index in sources[operands[0]] | sources[operands[1]]:
                tiles[index].feeds_product_loop |= tiles[index].in_loop
            inputs = set()
        elif op == "tt.expand_dims":
            axes = {axis + (axis >= int(re.findall(r"axis = (\d)", rest)[0])) for axis in axes}
        for result in results:
            sources[result] = inputs
            irregular[result] = (
                long_axes if op in ("tt.load", "arith.divsi", "arith.remsi") or (axes and op == "tt.reshape") else axes
            )
    return tiles


def _shape(instruction: str) -> list[int]:
    """Of its result, which is the last type that it names."""
    found = re.findall(r"tensor<([\dx]+)x", instruction)
    return [int(size) for size in found[-1].split("x")] if found else []


def _element_bytes(load: str) -> int:
    return int(re.findall(r"!tt\.ptr<\D+(\d+)", load)[0]) // 8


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
    place, is_inline = "", False
    for line in assembly.splitlines():
        if "inline asm" in line:
            is_inline = "begin" in line
        # Triton 3.9 numbers the lines of inline assembly as if each were a further line of the source.
        elif not is_inline and (found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line)):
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
