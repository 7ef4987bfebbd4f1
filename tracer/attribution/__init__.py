"""From events and policy to a verdict. Pure: no files, processes or clocks."""
