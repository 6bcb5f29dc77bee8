"""The format of a trial's verdict.

A verdict travels from the child through a pipe, and waits for later jobs in a file that people read. So it
is text, and no exception can carry its meaning. The words that have a meaning are defined here alone, and
both the writers and the readers of a verdict take them from here.

The first line is about the plain kernels. If they pass, a line follows for each design that applies:

    passed
    narrow_blocks: kept, as it took 0.81 times as long
    wide_products: took 1.02 times as long
"""

from dataclasses import dataclass
from enum import Enum

from wdsproc.codecs.kernels.designs import DESIGNS

PASSED = "passed"


class Fault(Enum):
    """A way in which kernels did not run to their end. Kernels that are wrong or slow have no `Fault`."""

    NO_ANSWER = "gave no answer"
    CRASHED = "crashed"
    FAILED = "failed"

    def describe(self, cause: object) -> str:
        """Return the words with which a verdict reports this fault."""
        return f"{self.value} ({cause})"


@dataclass(frozen=True)
class Verdict:
    """What a trial has found. `text` is empty if there has been no trial."""

    text: str

    @property
    def passed(self) -> bool:
        """Tell whether the plain kernels agree with torch's and are faster."""
        return self.text.startswith(PASSED)

    @property
    def fault(self) -> Fault | None:
        """Return what kept the plain kernels from running to their end, if anything did."""
        for fault in Fault:
            if self.text.startswith(fault.value):
                return fault
        return None

    @property
    def kept_designs(self) -> list[str]:
        return [design for design in DESIGNS if f"\n{describe_kept(design)}" in self.text]


def describe_kept(design: str) -> str:
    """Return how the line of a design begins if the trial keeps the design."""
    return f"{design}: kept"
