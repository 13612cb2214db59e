"""From the files of a checkpoint to a decoder on a back end."""
