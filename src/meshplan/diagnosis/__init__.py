"""Why a run is slow or ran out of memory, from what it printed and what it should have done."""
