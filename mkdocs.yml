site_name: chexds
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
validation: {anchors: warn, omitted_files: warn}
markdown_extensions: [toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            members_order: source
            separate_signature: true
            filters: ["!^_"]
nav:
  - index.md
  - Guides: [own-data.md, auto.md, data-sets.md, python.md, own-code.md, backbones.md, hardware.md, cluster.md, interpretation.md, paper.md]
  - Reference: [data.md, configuration.md, training.md, ensembles.md, evaluation.md, prediction.md, runs.md, reference.md]
  - Evidence: [papers.md, results.md, performance.md, recipes.md]
  - development.md
