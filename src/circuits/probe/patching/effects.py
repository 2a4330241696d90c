"""Results of interventions. An effect is the patched metric minus the unpatched one."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits.probe.stats import Estimate, Interval, format_or_dash, interval
from circuits.results import Result

NO_GAP = 1e-6
SITE_NAMES = {
    "z": "head outputs",
    "q": "queries",
    "k": "keys",
    "v": "values",
    "resid": "the stream",
    "mlp": "MLP outputs",
}


@dataclass(frozen=True, eq=False, repr=False)
class _Effects(Result):
    """`clean` and `corrupt` are the metric of the two unpatched runs, for the examples that `rows` numbers."""

    per_example: Float[np.ndarray, "*cell example"]
    clean: Float[np.ndarray, "example"]
    corrupt: Float[np.ndarray, "example"]
    metric: str
    direction: str
    provenance: dict[str, Any]
    rows: tuple[int, ...]
    tokens: tuple[dict[str, Any], ...]
    notes: tuple[str, ...]

    @property
    def _averaged(self) -> list[int] | slice:
        """The examples in the means: all, unless a sweep by position could align only some."""
        return self.provenance.get("averaged_examples") or slice(None)

    def _recovered(self, per_example: np.ndarray | None = None) -> Interval:
        gap = (self.clean - self.corrupt)[self._averaged] * (1 if self.direction == "denoise" else -1)
        effects = (self.per_example if per_example is None else per_example)[..., self._averaged]
        return interval(effects, per=gap if abs(gap.mean()) > NO_GAP else 0.0)

    def _columns(self, per_example: np.ndarray) -> dict[str, np.ndarray]:
        names = ("effect", "low", "high", "recovered", "recovered_low", "recovered_high")
        return dict(
            zip(names, (*interval(per_example[..., self._averaged]), *self._recovered(per_example)), strict=True)
        )

    def _header(self) -> str:
        clean, corrupt = self.clean[self._averaged].mean(), self.corrupt[self._averaged].mean()
        return f"{self.metric}: clean {clean:.3f}, corrupt {corrupt:.3f}"


@dataclass(frozen=True, eq=False, repr=False)
class Effect(_Effects):
    """One intervention."""

    intervention: str

    @property
    def effect(self) -> float:
        return float(self.per_example.mean())

    @property
    def recovered(self) -> float:
        """The effect as a share of the way from the unpatched run to the other one."""
        return float(self._recovered()[0])

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {
                "intervention": self.intervention,
                **{name: float(value) for name, value in self._columns(self.per_example).items()},
            }
        ]

    def _content(self) -> dict[str, Any]:
        return super()._content() | self._rows()[0]

    def _summary(self) -> str:
        row = self._rows()[0]
        return (
            f"{self.intervention}\n  {self._header()}\n"
            f"  effect {Estimate(row['effect'], row['low'], row['high']):+z.3f}"
            + f", {row['recovered']:z.0%} of the gap"
            * (not np.isnan(row["recovered"]))
        )


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(_Effects):
    """One intervention per cell [layer, column]. `axis` says whether a column is a head, a group of heads that
    share keys and values, or a position. `estimates` are from gradients, and never mixed with measurements."""

    site: str
    axis: str
    estimates: Float[np.ndarray, "layer column"] | None = None
    method: str = "resample"
    _others: dict[str, Float[np.ndarray, "example"]] = field(default_factory=dict)

    @property
    def effects(self) -> Float[np.ndarray, "layer column"]:
        """The mean over examples; NaN where nothing was measured."""
        return self.per_example[..., self._averaged].mean(-1)

    @property
    def recovered(self) -> Float[np.ndarray, "layer column"]:
        """The effects as shares of the way from the unpatched run to the other one."""
        return self._recovered()[0]

    def _name(self, layer: int, column: int) -> str:
        return f"MLP{layer}@{column}" if self.site == "mlp" else f"L{layer}{self.axis[0].upper()}{column}"

    @property
    def others(self) -> dict[str, float]:
        """The effects of the senders that are no heads: "embed", "MLP0" and so on."""
        return {name: float(values.mean()) for name, values in self._others.items()}

    def _other_rows(self) -> list[dict[str, Any]]:
        return [
            {"head": name} | {key: float(value) for key, value in self._columns(values).items()}
            for name, values in self._others.items()
        ]

    def _rows(self) -> list[dict[str, Any]]:
        columns = self._columns(self.per_example) | ({} if self.estimates is None else {"estimate": self.estimates})
        return [
            ({"layer": at[0], "position": at[1]} if self.axis == "position" else {"head": self._name(*at)})
            | {name: float(values[at]) for name, values in columns.items()}
            for at in np.ndindex(self.effects.shape)
        ]

    def _content(self) -> dict[str, Any]:
        content = {name: value for name, value in super()._content().items() if name != "estimates"}
        return {"effects": self._rows(), "others": self._other_rows(), **content, "others_per_example": self._others}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows, shape = content["effects"], np.shape(content["per_example"])[:2]
        estimates = np.reshape([row["estimate"] for row in rows], shape).tolist() if "estimate" in rows[0] else None
        return {"estimates": estimates, "_others": content.get("others_per_example", {})}

    def _largest(self, count: int) -> list[tuple[str, dict[str, Any]]]:
        named = zip((self._name(*at) for at in np.ndindex(self.effects.shape)), self._rows(), strict=True)
        measured = [(name, row) for name, row in named if not np.isnan(row["effect"])]
        measured += [(row["head"], row) for row in self._other_rows()]
        return sorted(measured, key=lambda pair: -abs(pair[1]["effect"]))[:count]

    def _summary(self) -> str:
        lines = [
            f"  {name:<10}{row['effect']:+9.3f}{format_or_dash(row['recovered'], '+z.0%'):>7}"
            for name, row in self._largest(8)
        ]
        header = f"  {self._header()}; the largest effects, and their share of the gap:"
        return "\n".join([self._title(), header, *lines, *(f"  {note}" for note in self.notes)])

    def _title(self) -> str:
        how = self.direction if self.method == "resample" else f"{self.direction}, {self.method}"
        return f"Patching {SITE_NAMES.get(self.site, self.site)} in {self.provenance['model']} ({how})"


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """The logits that each head writes directly. It is no intervention: effects through later layers are missed."""

    per_example: Float[np.ndarray, "layer head example"]
    provenance: dict[str, Any]
    _others: dict[str, Float[np.ndarray, "example"]]

    @property
    def others(self) -> dict[str, float]:
        """The logits of "embed", "MLP0" and so on."""
        return {name: float(values.mean()) for name, values in self._others.items()}

    def _other_rows(self) -> list[dict[str, Any]]:
        keys = ("logits", "low", "high")
        return [
            {"head": name, **dict(zip(keys, map(float, interval(own)), strict=True))}
            for name, own in self._others.items()
        ]

    @property
    def logits(self) -> Float[np.ndarray, "layer head"]:
        return self.per_example.mean(-1)

    def _rows(self) -> list[dict[str, Any]]:
        mean, low, high = interval(self.per_example)
        return [
            {"head": f"L{at[0]}H{at[1]}", "logits": float(mean[at]), "low": float(low[at]), "high": float(high[at])}
            for at in np.ndindex(mean.shape)
        ]

    def _content(self) -> dict[str, Any]:
        return {
            "heads": self._rows(),
            "others": self._other_rows(),
            **super()._content(),
            "others_per_example": self._others,
        }

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"_others": content.get("others_per_example", {})}

    def _summary(self) -> str:
        top = sorted(self._rows() + self._other_rows(), key=lambda row: -np.nan_to_num(abs(row["logits"]), nan=-1))[:8]
        lines = [f"  {row['head']:<8}{row['logits']:+9.3f}" for row in top if not np.isnan(row["logits"])]
        return "\n".join([f"Direct logit attribution in {self.provenance['model']}", *lines])
