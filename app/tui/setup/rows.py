"""A list that is redrawn often."""

from rich.text import Text
from textual.widgets import OptionList


class Rows(OptionList):
    def set_rows(self, rows: list[Text]) -> None:
        """In place if there are as many as before, which keeps the highlight and the scrolling."""
        if len(rows) == self.option_count:
            for place, row in enumerate(rows):
                self.replace_option_prompt_at_index(place, row)
        else:
            self.set_options(rows)
