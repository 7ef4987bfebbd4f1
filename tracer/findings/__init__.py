"""The life of a finding, which is a tool and a path, and grouping findings by their cause."""
