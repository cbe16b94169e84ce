site_name: mlkernel
site_description: Multilayer arc-cosine kernel machines for scikit-learn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
nav:
  - Getting started: index.md
  - Which estimator?: which-estimator.md
  - Coming from SVC: from-svc.md
  - Raw tables: tables.md
  - Choosing layers and solvers: choosing.md
  - Infinite networks: networks.md
  - The mathematics: mathematics.md
  - Writing a layer: writing-a-layer.md
  - Scaling up: scaling.md
  - Convolutional features: convolution.md
  - Exact convolutional kernels: exact-convolution.md
  - The multilayer kernel machine: mkm.md
  - Data sets: datasets.md
  - Reproduced tables: results.md
  - Performance: performance.md
  - Saved models: saving.md
  - Troubleshooting: troubleshooting.md
  - Architecture: architecture.md
  - API reference: api.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
