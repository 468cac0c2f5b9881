site_name: shmvec
site_dir: build/site
exclude_docs: "*.py"
theme:
  name: readthedocs
  navigation_depth: 3

nav:
  - README.md
  - Start:
      - tutorial.md
  - Guides:
      - guides/trainers.md
      - guides/rollouts.md
      - guides/recipes.md
      - guides/evaluation.md
      - guides/recording.md
      - guides/workers.md
      - guides/batches.md
      - guides/wrappers.md
      - guides/failures.md
      - guides/inside.md
      - guides/snapshots.md
      - guides/simulators.md
      - guides/agents.md
      - guides/managers.md
      - guides/buffers.md
      - guides/ray.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/differences.md
      - reference/troubleshooting.md
      - reference/failures.md
      - reference/hosts.md
      - reference/formats.md
  - Design:
      - design/performance.md
      - design/architecture.md
      - design/development.md

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/defaults.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            # The page lists the methods that all classes share only once.
            filters: ["!^_", "!^(apply|stats|worker_pids|nbytes)$"]
