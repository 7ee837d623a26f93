"""The panes and bars. They paint lines, and leave what the lines say to `views`."""
