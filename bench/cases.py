"""The definition of a benchmark case, its targets and its measurements."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, TypedDict, TypeVar

JAXKERN = "jaxkern"
"""The name of the implementation under test, and the prefix of the names of its variants."""
SKLEARN = "scikit-learn"
INTELEX = "intelex"
ROOFLINE = "roofline"

Inputs = TypeVar("Inputs")
Device = Literal["cpu", "gpu"]
Direction = Literal[">=", "<="]
TimedCall = Callable[[], object]
Implementation = Callable[[Inputs], TimedCall]
"""Takes the inputs of a case, does untimed imports and transfers, and returns the timed call."""


class MachineInfo(TypedDict):
    """The model names of the devices, and the versions of the installed packages."""

    cpu: str
    gpu: str | None
    versions: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The result of one implementation on one case."""

    cold: float
    """Seconds of the first call, with an empty executable cache."""
    warm: float
    """Median seconds of the later calls."""
    peak_bytes: int | None
    """None if the process has run another case before."""
    error: float | None
    """None for a calibration, whose result is not checked."""
    compile_seconds: float = 0.0
    """The part of `cold` that JAX spent tracing, lowering and compiling."""
    program_count: int = 0
    """The number of programs that JAX compiled."""
    similar_program_count: int | None = None
    """The number of further programs for the case's `create_similar_inputs`."""
    cached: float | None = None
    """Seconds of the first call of a second process, with the cache that the first one filled."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on a value that is derived from the measurements of a case."""

    label: str
    compute_value: Callable[[Mapping[str, Measurement]], float | None]
    """Raises KeyError or returns None if a required measurement is missing."""
    bound: float
    direction: Direction = ">="


class Procedure(NamedTuple):
    """How the implementations of a case are run."""

    group: str = ""
    """Consecutive cases of one group run in turn, in one process for each implementation."""
    isolates_jaxkern: bool = False
    """Whether jaxkern has a new process for this case, even in a group."""
    measures_cached_call: bool = False
    """Whether a second process of jaxkern measures `Measurement.cached`."""
    repeats: int = 5
    """The number of warm calls, which `jaxkern.timing.time_call` adapts to their duration."""
    single_run_seconds: float = 60
    """A baseline whose first call takes longer is not repeated: its warm-up time is negligible."""


@dataclasses.dataclass(frozen=True)
class Case(Generic[Inputs]):
    """One workload, which each implementation runs in a separate process."""

    name: str
    device: Device
    create_inputs: Callable[[], Inputs]
    implementations: Mapping[str, Implementation[Inputs]]
    compute_error: Callable[..., float]
    """Takes the inputs and the result of a timed call."""
    tolerance: float
    """The largest error of a correct result."""
    targets: Sequence[Target] = ()
    calibrations: Mapping[str, Implementation[Inputs]] = dataclasses.field(default_factory=dict)
    """Calls that measure the hardware. They are timed, and their results are not checked."""
    series: tuple[str, int] | None = None
    """The workload name and size, if the overview should plot time against size."""
    create_similar_inputs: Callable[[], Inputs] | None = None
    """Returns inputs of a slightly different shape, for which jaxkern should compile nothing."""
    procedure: Procedure = dataclasses.field(default_factory=Procedure)


def format_target(
    label: str, value: float | None, bound: float, direction: Direction = ">="
) -> str:
    """Return the label, the value, and whether the value satisfies the bound."""
    if value is None:
        return f"{label}: not measured"
    is_met = value >= bound if direction == ">=" else value <= bound
    return f"{label} {value:.3g} ({direction} {bound:g} {'met' if is_met else 'MISSED'})"


def get_fastest_seconds(
    measurements: Mapping[str, Measurement], prefixes: str | tuple[str, ...], field: str = "warm"
) -> float:
    """Return the least `field` among the names that have one of `prefixes`, or raise KeyError."""
    seconds = [getattr(m, field) for name, m in measurements.items() if name.startswith(prefixes)]
    if not seconds:
        raise KeyError(prefixes)
    return min(seconds)


def create_speedup_target(baseline: str, bound: float, *prefixes: str) -> Target:
    """Return a minimum speedup over the fastest implementation whose name has one of `prefixes`.

    `baseline` appears in the label, and is the default prefix.
    """

    def compute_speedup(measurements: Mapping[str, Measurement]) -> float:
        return get_fastest_seconds(measurements, prefixes or baseline) / measurements[JAXKERN].warm

    return Target(f"speed / {baseline}", compute_speedup, bound)


def create_score_target(label: str, bound: float) -> Target:
    """Return a minimum for jaxkern's score, which is 1 - error."""
    return Target(label, lambda measurements: 1 - measurements[JAXKERN].error, bound)


def create_score_difference_target(baseline: str, bound: float) -> Target:
    """Return a maximum for the score of `baseline` minus jaxkern's score."""
    return Target(
        f"{baseline} score - score",
        lambda measurements: measurements[JAXKERN].error - measurements[baseline].error,
        bound,
        "<=",
    )


def create_memory_target(max_megabytes: float) -> Target:
    """Return a maximum for jaxkern's peak memory."""
    return Target(
        "peak MB", lambda measurements: measurements[JAXKERN].peak_bytes / 1e6, max_megabytes, "<="
    )


def create_time_target(max_seconds: float) -> Target:
    """Return a maximum for jaxkern's warm time."""
    return Target("warm s", lambda measurements: measurements[JAXKERN].warm, max_seconds, "<=")


def create_compile_target(max_seconds: float) -> Target:
    """Return a maximum for jaxkern's compilation time."""
    return Target(
        "compilation s",
        lambda measurements: measurements[JAXKERN].compile_seconds,
        max_seconds,
        "<=",
    )
