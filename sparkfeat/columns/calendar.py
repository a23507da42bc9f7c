"""The parts of a date and a time, from seconds since 1970 on a wall clock."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkfeat.columns.times import DAY


class Calendar:
    """Works on NumPy arrays. For anything else that has arithmetic, override `count` and `first_second`."""

    def count(self, seconds: Any, unit: str) -> Any:
        """Whole months ("M") or years ("Y") since 1970."""
        return seconds.astype("datetime64[s]").astype(f"datetime64[{unit}]").astype(np.int64)

    def first_second(self, count: Any, unit: str) -> Any:
        """When the month or the year with this count began."""
        return count.astype(f"datetime64[{unit}]").astype("datetime64[s]").astype(np.int64)

    def start(self, seconds: Any, unit: str, later: int = 0) -> Any:
        return self.first_second(self.count(seconds, unit) + later, unit)

    def days_into(self, seconds: Any, unit: str) -> Any:
        return (seconds - self.start(seconds, unit)) // DAY

    def weekday(self, seconds: Any) -> Any:
        return (seconds // DAY + 3) % 7  # 1970 began on a Thursday.

    def week(self, seconds: Any) -> Any:
        thursday = seconds + (3 - self.weekday(seconds)) * DAY  # An ISO week belongs to the year of its Thursday.
        return self.days_into(thursday, "Y") // 7

    def share(self, seconds: Any, unit: str) -> Any:
        start = self.start(seconds, unit)
        return (seconds - start) / (self.start(seconds, unit, 1) - start)


Formula = Callable[[Calendar, Any], Any]

# For each part: its least value, how many values it has, and its place among them.
CALENDAR: dict[str, tuple[int, int, Formula]] = {
    "year": (1, 9999, lambda calendar, seconds: calendar.count(seconds, "Y") + 1969),
    "quarter": (1, 4, lambda calendar, seconds: calendar.count(seconds, "M") % 12 // 3),
    "month": (1, 12, lambda calendar, seconds: calendar.count(seconds, "M") % 12),
    "week": (1, 53, lambda calendar, seconds: calendar.week(seconds)),
    "day_of_year": (1, 366, lambda calendar, seconds: calendar.days_into(seconds, "Y")),
    "day": (1, 31, lambda calendar, seconds: calendar.days_into(seconds, "M")),
    "weekday": (0, 7, lambda calendar, seconds: calendar.weekday(seconds)),
    "hour": (0, 24, lambda _, seconds: seconds % DAY // 3600),
    "minute": (0, 60, lambda _, seconds: seconds % 3600 // 60),
}
# For each part: the share of its cycle that has passed.
CYCLES: dict[str, Formula] = {
    "time_of_day": lambda _, seconds: seconds % DAY / DAY,
    "time_of_week": lambda calendar, seconds: (calendar.weekday(seconds) + seconds % DAY / DAY) / 7,
    "time_of_month": lambda calendar, seconds: calendar.share(seconds, "M"),
    "time_of_year": lambda calendar, seconds: calendar.share(seconds, "Y"),
}

# For each cycle: the part in whose cells it is counted and compared.
CELLS_OF_CYCLES = {
    "time_of_day": "hour",
    "time_of_week": "hour_of_week",
    "time_of_month": "day",
    "time_of_year": "week",
}
ALL_TIMES = "all"  # The name of the histogram whose one cell counts every time, null or not.
SIGNS = "signs"  # That of the histogram of what the times tell about their zone or their unit.

_FIRST_YEAR, _LAST_YEAR = 1800, 2300  # A year beyond these is counted with the nearer.


def part_cells(part: str, seconds: np.ndarray) -> np.ndarray:
    """The value of a part for each time, as a whole number. A cycle has that of the part that it is counted in."""
    part = CELLS_OF_CYCLES.get(part, part)
    if part == "hour_of_week":
        return 24 * part_cells("weekday", seconds) + part_cells("hour", seconds)
    least, _, formula = CALENDAR[part]
    values = least + formula(Calendar(), seconds)
    return values.clip(_FIRST_YEAR, _LAST_YEAR) if part == "year" else values
