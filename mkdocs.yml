site_name: jaxcontract
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Fit a stable model: fitting.md
  - MLP fields: mlp.md
  - Convolutions: convolutions.md
  - Your own matrix: own-model.md
  - Extending: extending.md
  - What is guaranteed: guarantees.md
  - Method: method.md
  - Differentiation: differentiation.md
  - Driven systems: driven.md
  - The command: command.md
  - Files: files.md
  - Results: results.md
  - Speed: speed.md
  - API: api.md
  - Contributing: contributing.md
