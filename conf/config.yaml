# Every key and its default comes from the typed schema: see docs/configuration.md, or `megarlhf train --help`.
# Recipes are in experiment/. Pick one with +experiment=NAME, and change any key with key=value.
defaults:
  - megarlhf_schema
  - _self_
