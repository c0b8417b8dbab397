"""Views of a study's report: files, figures, TensorBoard and the terminal."""
