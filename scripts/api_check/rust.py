"""The public items of the workspace's libraries, from rustdoc's JSON.

Whatever obliges a user is one fact, so that adding to it changes it: a trait's required items, and
the variants or fields of a type that can be matched or built in full.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .rust_types import Json, bounds, generics, path, signature, type_

_AUTO_TRAITS = ("Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe")
_UNSTABLE_TRAITS = ("StructuralPartialEq", "TrivialClone")


def facts(checkout: Path) -> set[str]:
    def cargo(arguments: str, **variables: str) -> bytes:
        command = ["cargo", *arguments.split()]
        return subprocess.check_output(command, cwd=checkout, env=os.environ | variables)

    workspace = json.loads(cargo("metadata --no-deps --format-version 1"))
    cargo(
        "doc --locked --workspace --no-deps", RUSTDOC=str(Path(__file__).with_name("rustdoc-json"))
    )
    found: set[str] = set()
    for package in (each for each in workspace["packages"] if each["publish"] != []):
        name, features = package["name"], package["features"]
        found |= {f"{name} has the feature {feature}" for feature in features}
        # A new default feature could hide a gate on an item that had none.
        found.add(f"{name} has by default = ({', '.join(sorted(features.get('default', [])))})")
        for target in package["targets"]:
            if "lib" in target["kind"]:
                file = Path(workspace["target_directory"], "doc", f"{target['name']}.json")
                found |= set(_Crate(json.loads(file.read_bytes())).facts(target["name"]))
    return found


class _Crate:
    def __init__(self, documented: Json) -> None:
        self._root, self._index = documented["root"], documented["index"]

    def facts(self, name: str) -> Iterator[str]:
        return self._item(name, self._index[str(self._root)])

    def _items(self, ids: list[int | None]) -> list[Json]:
        """Those that are public and belong to this crate."""
        return [self._index[str(each)] for each in ids if str(each) in self._index]

    def _members(self, parent: str, ids: list[int | None]) -> Iterator[str]:
        for item in self._items(ids):
            name = item["name"] or item["inner"]["use"]["name"]
            yield from self._item(f"{parent}::{name}", item)

    def _item(self, name: str, item: Json) -> Iterator[str]:
        [(kind, inner)] = item["inner"].items()
        match kind:
            case "module":
                yield from self._members(name, inner["items"])
            case "use" if targets := self._items([inner["id"]]):
                yield from self._item(
                    name.rpartition("::")[0] if inner["is_glob"] else name, *targets
                )
            case "use":
                yield f"{name} = re-export"
            case "function":
                header = inner["header"]
                of = generics(inner["generics"]) + signature(inner["sig"])
                yield f"{name} = {'unsafe ' * header['is_unsafe']}fn{of}"
                if header["is_const"]:
                    yield f"{name} is const"
            case "constant" | "assoc_const" | "static":
                yield f"{name} = {kind} {type_(inner['type'])}"
            case "struct_field":
                yield f"{name} = field {type_(inner)}"
            case "type_alias":
                yield f"{name} = type{generics(inner['generics'])} {type_(inner['type'])}"
            case "assoc_type":
                yield f"{name} = type {bounds(inner['bounds']) or type_(inner['type'])}"
            case "trait":
                yield from self._trait(name, inner)
            case "struct" | "variant":
                yield from self._fields(name, item, inner["kind"])
            case "enum":
                yield from self._variants(name, item, inner)
            case _:
                yield f"{name} = {kind}"
        if kind in ("struct", "enum"):
            yield f"{name} = {kind}{generics(inner['generics'])}"
            yield from self._impls(name, inner["impls"])

    def _trait(self, name: str, trait: Json) -> Iterator[str]:
        def is_required(item: Json) -> bool:
            [(kind, inner)] = item["inner"].items()
            return not inner[{"function": "has_body", "assoc_const": "value"}.get(kind, "type")]

        required = sorted(item["name"] for item in self._items(trait["items"]) if is_required(item))
        head = f"{'unsafe ' * trait['is_unsafe']}trait{generics(trait['generics'])}"
        yield f"{name} = {head}: {bounds(trait['bounds'])} {{ {', '.join(required)} }}"
        if trait["is_dyn_compatible"]:
            yield f"{name} can be dyn"
        yield from self._members(name, trait["items"])
        for impl in (item["inner"]["impl"] for item in self._items(trait["implementations"])):
            yield f"{name} is implemented{generics(impl['generics'])} for {type_(impl['for'])}"

    def _fields(self, name: str, item: Json, kind: Json) -> Iterator[str]:
        shape, inner = (kind, []) if isinstance(kind, str) else next(iter(kind.items()))
        ids = inner if isinstance(inner, list) else inner["fields"]
        is_partial = None in ids or (isinstance(inner, dict) and inner["has_stripped_fields"])
        if not (is_partial or _is_open(item)):
            names = sorted(field["name"] for field in self._items(ids))
            yield f"{name} is made of = {shape}({', '.join(names)})"
        elif "variant" in item["inner"]:
            yield f"{name} = variant"
        yield from self._members(name, ids)

    def _variants(self, name: str, item: Json, enum: Json) -> Iterator[str]:
        variants = self._items(enum["variants"])
        if not (enum["has_stripped_variants"] or _is_open(item)):
            yield f"{name} is one of = {', '.join(sorted(each['name'] for each in variants))}"
        # Such an enum can be cast to an integer.
        if all(each["inner"]["variant"]["kind"] == "plain" for each in variants):
            yield from (f"{name}::{each['name']} comes at = {i}" for i, each in enumerate(variants))
        yield from self._members(name, enum["variants"])

    def _impls(self, name: str, ids: list[int | None]) -> Iterator[str]:
        for impl in (item["inner"]["impl"] for item in self._items(ids)):
            trait = impl["trait"] and path(impl["trait"])
            if impl["blanket_impl"] or impl["is_negative"] or trait in _UNSTABLE_TRAITS:
                continue
            of = f"impl{generics(impl['generics'])}"
            if not trait:
                facts = self._members(name, impl["items"])
                yield from (f"{fact}, in {of} {type_(impl['for'])}" for fact in facts)
            elif not impl["is_synthetic"]:
                yield f"{name} has {of} {trait} for {type_(impl['for'])}"
            elif trait in _AUTO_TRAITS:
                yield f"{name} can be {trait}"


def _is_open(item: Json) -> bool:
    return "non_exhaustive" in item["attrs"]
