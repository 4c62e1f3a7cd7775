"""Types and signatures from rustdoc's JSON as text, without what no caller can depend on.

That is the names of parameters and lifetimes, and the modules that types are defined in.
"""

from typing import Any

Json = Any


def type_(node: Json) -> str:
    if node is None:
        return "()"
    if isinstance(node, str):
        return "_"
    [(kind, inner)] = node.items()
    match kind:
        case "primitive" | "generic":
            return str(inner)
        case "resolved_path":
            return path(inner)
        case "borrowed_ref":
            lifetime = "'static " if inner["lifetime"] == "'static" else ""
            return f"&{lifetime}{'mut ' * inner['is_mutable']}{type_(inner['type'])}"
        case "raw_pointer":
            return f"*{'mut' if inner['is_mutable'] else 'const'} {type_(inner['type'])}"
        case "tuple":
            return f"({', '.join(map(type_, inner))})"
        case "slice":
            return f"[{type_(inner)}]"
        case "array":
            return f"[{type_(inner['type'])}; {inner['len']}]"
        case "impl_trait":
            return f"impl {bounds(inner)}"
        case "dyn_trait":
            return "dyn " + " + ".join(path(each["trait"]) for each in inner["traits"])
        case "qualified_path":
            return f"{type_(inner['self_type'])}::{inner['name']}"
        case "function_pointer":
            return f"{'unsafe ' * inner['header']['is_unsafe']}fn{signature(inner['sig'])}"
    raise ValueError(f"rustdoc gave a kind of type that is not known here: {kind}")


def path(node: Json) -> str:
    return str(node["path"].rpartition("::")[2]) + _arguments(node["args"])


def signature(node: Json) -> str:
    return f"({', '.join(type_(of) for _, of in node['inputs'])}) -> {type_(node['output'])}"


def bounds(nodes: list[Json]) -> str:
    def bound(node: Json) -> str:
        if trait := node.get("trait_bound"):
            return ("?" if trait["modifier"] == "maybe" else "") + path(trait["trait"])
        return "'static" if node.get("outlives") == "'static" else ""

    return " + ".join(sorted(filter(None, map(bound, nodes))))


def generics(node: Json) -> str:
    """The type parameters, each followed by its bounds, whether inline or in a `where` clause."""
    limits: dict[str, list[Json]] = {}
    for parameter in node["params"]:
        if (of_type := parameter["kind"].get("type")) and not of_type["is_synthetic"]:
            limits[parameter["name"]] = list(of_type["bounds"])
    for predicate in node["where_predicates"]:
        if limit := predicate.get("bound_predicate"):
            limits.setdefault(type_(limit["type"]), []).extend(limit["bounds"])
    listed = (f"{name}: {bounds(of)}".removesuffix(": ") for name, of in limits.items())
    return f"<{', '.join(listed)}>" if limits else ""


def _arguments(node: Json) -> str:
    if not node:
        return ""
    if call := node.get("parenthesized"):
        return f"({', '.join(map(type_, call['inputs']))}) -> {type_(call['output'])}"
    inner = node["angle_bracketed"]
    listed = [type_(each["type"]) for each in inner["args"] if "type" in each]
    listed += [each["const"]["expr"] for each in inner["args"] if "const" in each]
    for constraint in inner["constraints"]:
        name, binding = constraint["name"], constraint["binding"]
        if "equality" in binding:
            listed.append(f"{name}={type_(binding['equality']['type'])}")
        else:
            listed.append(f"{name}: {bounds(binding['constraint'])}")
    return f"<{', '.join(listed)}>" if listed else ""
