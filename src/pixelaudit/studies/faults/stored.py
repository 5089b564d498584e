"""`open_faults`: the fault rates that a run holds."""

from pixelaudit.api.result import Run, as_result
from pixelaudit.core.errors import InputError
from pixelaudit.studies.faults.counts import stored_measurements
from pixelaudit.studies.faults.result import FaultRates


def open_faults(run: Run) -> FaultRates:
    """Those of the latest call of `faults` on this run. It needs no PyTorch."""
    result = as_result(run)
    if not (stored := stored_measurements(result.store)):
        raise InputError(f"no faults were measured in {result.folder}: run pixelaudit faults first")
    return FaultRates(stored[-1], result.info, result)
