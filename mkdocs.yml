# `make docs` builds the manual into site/. A broken link or docstring fails the build.
site_name: asyncjobx
site_description: Describe a distributed app once, and run it on any scheduler
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, src]

theme:
  name: material
  font: false # so that the site asks no other server for anything
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search:
      separator: '[\s\-.]+' # with the dot, `macros.Values` finds its longer name
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^test_"]

nav:
  - Home: index.md
  - Start:
      - Quickstart: quickstart.md
      - Tutorial: tutorial.md
      - Concepts: concepts.md
      - Coming from TorchX: migration.md
  - Run experiments:
      - Sweeps and results: sweeps.md
      - Python functions: functions.md
      - Hydra: hydra.md
      - Components: components.md
      - Workspaces: workspaces.md
      - Outputs: outputs.md
      - Long runs: life-cycle.md
      - Reruns: rerun.md
      - Secrets: secrets.md
      - Trackers: trackers.md
      - The terminal UI: ui.md
      - Commands inside a job: exec.md
  - Run a platform:
      - In a service: service.md
      - Policies: policy.md
      - Operations: operations.md
      - Writing plugins: plugins.md
  - Schedulers:
      - local: schedulers/local.md
      - ssh: schedulers/ssh.md
      - Docker: schedulers/docker.md
      - Slurm: schedulers/slurm.md
      - LSF: schedulers/lsf.md
      - Kubernetes: schedulers/kubernetes.md
      - Kubernetes with MCAD: schedulers/kubernetes_mcad.md
      - Ray: schedulers/ray.md
      - AWS Batch: schedulers/aws_batch.md
      - SageMaker: schedulers/aws_sagemaker.md
      - Google Batch: schedulers/gcp_batch.md
  - Reference:
      - Command line: cli.md
      - Python API: python-api.md
      - Configuration: configuration.md
      - asyncjobx: reference/asyncjobx.md
      - asyncjobx.futures: reference/asyncjobx.futures.md
      - asyncjobx.sync: reference/asyncjobx.sync.md
      - asyncjobx.tracker: reference/asyncjobx.tracker.md
      - asyncjobx.distributed: reference/asyncjobx.distributed.md
      - asyncjobx.specs: reference/asyncjobx.specs.md
      - asyncjobx.plugins: reference/asyncjobx.plugins.md
      - asyncjobx.testing: reference/asyncjobx.testing.md
      - asyncjobx.gang: reference/asyncjobx.gang.md
      - asyncjobx.local: reference/asyncjobx.local.md
  - The project:
      - Changelog: changelog.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Testing: testing.md
