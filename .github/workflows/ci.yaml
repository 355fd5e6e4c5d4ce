# The steps are tasks of xtask, so that they can be run and tested anywhere.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # Debian 12, as the tasks expect: it has rustc's LLVM, and the guests' kernels.
    container:
      image: rust:1.95-bookworm
      options: --privileged
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: cargo xtask test --all

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
    env:
      # Such as HOST/OWNER. For any registry but GitHub's own, also set REGISTRY_USER and REGISTRY_TOKEN.
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: apt-get update && apt-get install --yes --no-install-recommends gh skopeo
      - run: >-
          printf %s "$REGISTRY_TOKEN" |
          skopeo login --authfile ~/.docker/config.json --username "$REGISTRY_USER" --password-stdin "${REGISTRY%%/*}"
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
      - run: cargo xtask publish --tag "$GITHUB_REF_NAME" --registry "$REGISTRY"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
