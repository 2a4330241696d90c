"""The results of patching: one `Effect`, a `Sweep` of many, and a direct logit `Attribution`.

An *effect* is the metric in the patched run minus that in the unpatched one. It is *recovered* as a share of the gap
between the clean and the corrupt run. Means are over examples, and intervals are 95% confidence intervals.

The methods with a leading underscore serve `Result`, which makes a table, JSON and a repr of them: `_rows` is the
table, `_json_fields` the JSON, `_fields_from_json` reads back what `_json_fields` reshaped, and `_summary` is the repr.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits.probe.nodes import Head
from circuits.probe.stats import Estimate, Interval, format_or_dash, interval
from circuits.probe.tasks.metrics import NO_GAP
from circuits.results import Result

SITE_NAMES = {
    "z": "head outputs",
    "q": "queries",
    "k": "keys",
    "v": "values",
    "resid": "the stream",
    "mlp": "MLP outputs",
}
_ROWS_IN_REPR = 8


@dataclass(frozen=True, eq=False, repr=False)
class _PatchingResult(Result):
    """What one intervention and a sweep of many have in common."""

    per_example: Float[np.ndarray, "*cell example"]  # The effects. `*cell` is [layer, column] in a sweep, else nothing.
    clean: Float[np.ndarray, "example"]  # The metric of the two unpatched runs.
    corrupt: Float[np.ndarray, "example"]
    metric: str
    direction: str  # "denoise" patches the corrupt run, and "noise" the clean one.
    provenance: dict[str, Any]
    rows: tuple[int, ...]  # Each example's number in the task.
    tokens: tuple[dict[str, Any], ...]  # Each example's prompts and answers as text, if the task was made from text.
    notes: tuple[str, ...]

    @property
    def _averaged(self) -> list[int] | slice:
        """The examples in the means: all, or in some sweeps by position only those of the commonest length."""
        return self.provenance.get("averaged_examples") or slice(None)

    def _recovered(self, per_example: Float[np.ndarray, "*cell example"]) -> Interval:
        """The effects as shares of the way from the unpatched run to the other one. NaN if there is no gap."""
        gaps = self.clean - self.corrupt if self.direction == "denoise" else self.corrupt - self.clean
        gaps = gaps[self._averaged]
        return interval(per_example[..., self._averaged], denominators=gaps if abs(gaps.mean()) > NO_GAP else 0.0)

    def _columns(self, per_example: Float[np.ndarray, "*cell example"]) -> dict[str, Float[np.ndarray, "*cell"]]:
        """The table's columns for these effects. `low` and `high` are the ends of an interval."""
        effect, low, high = interval(per_example[..., self._averaged])
        recovered, recovered_low, recovered_high = self._recovered(per_example)
        return {
            "effect": effect,
            "low": low,
            "high": high,
            "recovered": recovered,
            "recovered_low": recovered_low,
            "recovered_high": recovered_high,
        }

    def _row_of(self, per_example: Float[np.ndarray, "example"]) -> dict[str, Any]:
        return {name: float(value) for name, value in self._columns(per_example).items()}

    def _header(self) -> str:
        clean, corrupt = self.clean[self._averaged].mean(), self.corrupt[self._averaged].mean()
        return f"{self.metric}: clean {clean:.3f}, corrupt {corrupt:.3f}"


@dataclass(frozen=True, eq=False, repr=False)
class Effect(_PatchingResult):
    """The effect of one intervention, which `intervention` describes in words."""

    intervention: str

    @property
    def effect(self) -> float:
        """The mean over examples."""
        return float(self.per_example.mean())

    @property
    def recovered(self) -> float:
        """The effect as a share of the way from the unpatched run to the other one."""
        return float(self._recovered(self.per_example)[0])

    def _rows(self) -> list[dict[str, Any]]:
        return [{"intervention": self.intervention, **self._row_of(self.per_example)}]

    def _json_fields(self) -> dict[str, Any]:
        return super()._json_fields() | self._rows()[0]

    def _summary(self) -> str:
        row = self._row_of(self.per_example)
        effect = f"effect {Estimate(row['effect'], row['low'], row['high']):+z.3f}"
        if not np.isnan(row["recovered"]):
            effect += f", {row['recovered']:z.0%} of the gap"
        return f"{self.intervention}\n  {self._header()}\n  {effect}"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(_PatchingResult):
    """The effects of one intervention for each cell of a grid [layer, column]."""

    site: str  # The activation that was patched, or for path patching a description of the paths.
    axis: str  # What a column is: a "head", a "group" of heads that share keys and values, or a "position".
    estimates: Float[np.ndarray, "layer column"] | None = None  # By attribution patching, if heads were screened.
    method: str = "resample"  # What replaced the activation: the other run's value, "zero" or a mean.
    _others: dict[str, Float[np.ndarray, "example"]] = field(default_factory=dict)  # The embedding and the MLPs.

    @property
    def effects(self) -> Float[np.ndarray, "layer column"]:
        """The mean over examples; NaN where nothing was measured."""
        return self.per_example[..., self._averaged].mean(-1)

    @property
    def recovered(self) -> Float[np.ndarray, "layer column"]:
        """The effects as shares of the way from the unpatched run to the other one."""
        return self._recovered(self.per_example)[0]

    @property
    def others(self) -> dict[str, float]:
        """In path patching, the effects of the senders other than heads: "embed", "MLP0" and so on."""
        return {name: float(per_example.mean()) for name, per_example in self._others.items()}

    def _name(self, layer: int, column: int) -> str:
        """A cell's name, such as L5H5 for a head, L5G1 for a group, and L5P3 or MLP5@3 for a position."""
        if self.site == "mlp":
            return f"MLP{layer}@{column}"
        return f"L{layer}{self.axis[0].upper()}{column}"

    def _rows(self) -> list[dict[str, Any]]:
        return self._grid_rows() + self._other_rows()

    def _grid_rows(self) -> list[dict[str, Any]]:
        """A row for each cell of the grid, layer by layer."""
        columns = self._columns(self.per_example)
        if self.estimates is not None:
            columns["estimate"] = self.estimates
        rows = []
        for layer, column in np.ndindex(self.effects.shape):
            row: dict[str, Any] = {"head": self._name(layer, column)}
            if self.axis == "position":
                row = {"layer": layer, "position": column}
            rows.append(row | {name: float(values[layer, column]) for name, values in columns.items()})
        return rows

    def _other_rows(self) -> list[dict[str, Any]]:
        """The rows of the embedding and the MLPs, whose names stand in the column "head" too."""
        return [{"head": name, **self._row_of(per_example)} for name, per_example in self._others.items()]

    def _json_fields(self) -> dict[str, Any]:
        content = super()._json_fields()
        del content["estimates"]  # They are in the rows.
        return {
            "effects": self._grid_rows(),
            "others": self._other_rows(),
            **content,
            "others_per_example": self._others,
        }

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = content["effects"]
        estimates = None
        if "estimate" in rows[0]:
            grid_shape = np.shape(content["per_example"])[:2]
            estimates = np.reshape([row["estimate"] for row in rows], grid_shape).tolist()
        return {"estimates": estimates, "_others": content["others_per_example"]}

    def _largest(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        """The names and rows of the largest measured effects, by size."""
        names = [self._name(layer, column) for layer, column in np.ndindex(self.effects.shape)] + list(self._others)
        measured = [(name, row) for name, row in zip(names, self._rows(), strict=True) if not np.isnan(row["effect"])]
        return sorted(measured, key=lambda named_row: -abs(named_row[1]["effect"]))[:count]

    def _title(self) -> str:
        how = self.direction if self.method == "resample" else f"{self.direction}, {self.method}"
        return f"Patching {SITE_NAMES.get(self.site, self.site)} in {self.provenance['model']} ({how})"

    def _summary(self) -> str:
        lines = [self._title(), f"  {self._header()}; the largest effects, and their share of the gap:"]
        for name, row in self._largest(_ROWS_IN_REPR):
            lines.append(f"  {name:<10}{row['effect']:+9.3f}{format_or_dash(row['recovered'], '+z.0%'):>7}")
        lines += [f"  {note}" for note in self.notes]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """The logits that each head, each MLP and the embedding write directly, and not through later layers."""

    per_example: Float[np.ndarray, "layer head example"]
    provenance: dict[str, Any]
    _others: dict[str, Float[np.ndarray, "example"]]  # The embedding and the MLPs.

    @property
    def logits(self) -> Float[np.ndarray, "layer head"]:
        """The mean over examples."""
        return self.per_example.mean(-1)

    @property
    def others(self) -> dict[str, float]:
        """The logits of "embed", "MLP0" and so on."""
        return {name: float(per_example.mean()) for name, per_example in self._others.items()}

    def _rows(self) -> list[dict[str, Any]]:
        return self._grid_rows() + self._other_rows()

    def _grid_rows(self) -> list[dict[str, Any]]:
        """A row for each head, layer by layer."""
        mean, low, high = interval(self.per_example)
        return [
            {"head": str(Head(*cell)), "logits": float(mean[cell]), "low": float(low[cell]), "high": float(high[cell])}
            for cell in np.ndindex(mean.shape)
        ]

    def _other_rows(self) -> list[dict[str, Any]]:
        """The rows of the embedding and the MLPs, whose names stand in the column "head" too."""
        rows = []
        for name, per_example in self._others.items():
            mean, low, high = interval(per_example)
            rows.append({"head": name, "logits": float(mean), "low": float(low), "high": float(high)})
        return rows

    def _json_fields(self) -> dict[str, Any]:
        return {
            "heads": self._grid_rows(),
            "others": self._other_rows(),
            **super()._json_fields(),
            "others_per_example": self._others,
        }

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"_others": content["others_per_example"]}

    def _summary(self) -> str:
        measured = [row for row in self._rows() if not np.isnan(row["logits"])]
        largest = sorted(measured, key=lambda row: -abs(row["logits"]))[:_ROWS_IN_REPR]
        lines = [f"  {row['head']:<8}{row['logits']:+9.3f}" for row in largest]
        return "\n".join([f"Direct logit attribution in {self.provenance['model']}", *lines])
