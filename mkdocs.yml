site_name: nnrmt
site_description: A PyTorch laboratory for the random-matrix theory of neural-network kernels
copyright: Copyright 2026 the nnrmt authors. MIT licence.
use_directory_urls: false # so that site/index.html opens without a server

theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [site.css]
extra_javascript: ["https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-chtml.js"]
exclude_docs: "*.py"

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_signature_annotations: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false

nav:
  - index.md
  - Tutorials:
      - tutorials/first.md
      - tutorials/own_network.md
      - tutorials/features.md
      - tutorials/fine_tuning.md
      - tutorials/physics.md
      - tutorials/sweep.md
      - tutorials/whole_data.md
      - coming_from.md
  - Kernels:
      - modules.md
      - limits.md
      - limit_gradients.md
      - mean_kernels.md
      - operators.md
      - regression.md
      - layers.md
      - monitor.md
      - devices.md
      - distributed.md
  - Studies:
      - python.md
      - configuration.md
      - training.md
      - extending.md
      - files.md
      - sweeps.md
      - outputs.md
      - figures.md
  - Theory and evidence:
      - mathematics.md
      - finite_width.md
      - spikes.md
      - mean_field.md
      - learning_curves.md
      - accuracy.md
      - gallery.md
      - performance.md
  - API reference:
      - api/index.md
      - api/studies.md
      - api/measuring.md
      - api/limits.md
      - api/laws.md
      - api/regression.md
      - api/networks.md
      - api/errors.md
