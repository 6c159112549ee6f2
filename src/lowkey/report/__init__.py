"""One offline page on a run or a study."""
