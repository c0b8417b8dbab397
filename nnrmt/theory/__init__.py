"""What the theory says. [WZ] is Wang and Zhu, [BP] is Benigni and Péché: docs/mathematics.md."""
