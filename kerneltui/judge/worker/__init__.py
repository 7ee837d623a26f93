"""The only code that imports torch: the judge's process, and the runners that it forks."""
