# pip install ".[docs]" && mkdocs serve
site_name: jaxsim
site_description: Stochastic chemical kinetics on JAX
strict: true
hooks: [docs/site/pages.py]
exclude_docs: /site/
watch: [README.md, jaxsim, notebooks]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# docs/site/pages.py makes index.md and changelog.md, and fills the empty sections.
nav:
  - Home: index.md
  - coming-from.md
  - Manual: []
  - Notebooks: []
  - Reference: []
  - performance.md
  - architecture.md
  - changelog.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:  # solvers list the shared arguments that they take through **options
              {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/site/docstrings.py]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false
