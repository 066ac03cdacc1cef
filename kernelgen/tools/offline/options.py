"""What the emitted files are to be like."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from kernelgen.errors import KernelgenError


class FortranModule(enum.Enum):
    NONE = enum.auto()
    # The C functions as they are.
    BINDINGS = enum.auto()
    # Procedures that take arrays with their shapes.
    INTERFACES = enum.auto()


@dataclass(frozen=True)
class BuildOptions:
    target: str = "c"
    # The names of the CPUs that get a version of each function.
    cpus: tuple[str, ...] = ("native",)
    # What stands in front of each symbol that the linker sees.
    prefix: str = ""
    fortran: FortranModule = FortranModule.NONE
    # Whether every function joins a running team, whatever its `Export.joins_team` says.
    joins_team: bool = False
    # Whether the caller provides the memory for temporaries.
    has_workspace: bool = False

    def __post_init__(self) -> None:
        only_for_c = {
            "--cpu with several names": len(set(self.cpus)) > 1,
            "--team": self.joins_team,
            "--fortran-interfaces": self.fortran is FortranModule.INTERFACES,
        }
        if self.target != "c" and (given := [option for option, is_given in only_for_c.items() if is_given]):
            raise KernelgenError(f"{given[0]} is for the target c, not for {self.target}")
