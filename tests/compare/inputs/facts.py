"""What Keras itself promises about an input, and so what may be asked of dtf_lab."""

from dataclasses import replace

from tests.compare.records import Record


class Facts(Record):
    rows: int  # Roughly how many rows one pass has.
    seeded: bool = False  # The program calls `keras.utils.set_random_seed`.
    known: bool = True  # Two runs of the program give the same order.
    steady: bool = True  # All passes of one run give the same order.
    complete: bool = True  # Every pass of every run has the same rows, in whatever order.
    sized: bool = True  # Two runs give batches of the same sizes.
    copies: int | None = 1  # The most times that an id may come in a pass.
    mixed: bool = False  # The rows are fully shuffled.
    reshuffled: bool = False  # That shuffle is drawn anew for each pass.
    whole_passes: bool = True  # Each epoch is one pass.
    endless: bool = False
    loops: bool = False  # A pass draws several orders, so reading ahead changes the next pass.
    cached: bool = False
    costly: bool = False
    split: bool = False
    draws: bool = False
    known_draws: bool = True
    copied_draws: bool = False
    levels: bool = False
    known_levels: bool = True

    def but(self, **changes):
        return replace(self, **changes)

    def reordered(self, seed, again):
        """After a random order, which is drawn anew for each pass if `again`."""
        known = self.known and (self.seeded or seed is not None)
        return self.but(known=known, steady=self.steady and not again)

    def cut(self, rows):
        """After a step that keeps rows by their position, and may leave some unread."""
        return self.but(
            rows=rows,
            known=self.known and not self.loops,
            complete=self.complete and self.known and self.steady,
            known_draws=self.known_draws and not self.draws,
        )

    def filtered(self, rows):
        """After a step that keeps rows by their content."""
        return self.but(rows=rows, sized=self.sized and self.complete and not self.endless)

    def multiplied(self, times):
        """After a step that reads its input `times` times, or for ever."""
        return self.but(
            rows=self.rows * (times or 1),
            copies=times and self.copies and self.copies * times,
            endless=self.endless or times is None,
            loops=not self.steady,
            copied_draws=self.draws,
        )
