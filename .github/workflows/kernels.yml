# Checks and updates the pins in manifests/. It needs a store that outlives a job, so it runs only
# once the repository variable KERNEL_STORE names one.
name: Kernels

on:
  pull_request:
    paths: ["manifests/**", "artifact_loader/starter/requirements.toml"]
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions: {}

jobs:
  presence:
    if: vars.KERNEL_STORE && github.event_name == 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        name: [flashinfer, reference]
    uses: ./.github/workflows/kernel-presence.yml
    permissions:
      contents: read
    with:
      loader: .[buckets]
      manifest: manifests/${{ matrix.name }}.toml
      stores: ${{ vars.KERNEL_STORE }}
    secrets:
      store-environment: ${{ secrets.KERNEL_STORE_READER }}

  flashinfer:
    if: vars.KERNEL_STORE && github.event_name != 'pull_request'
    uses: ./.github/workflows/kernel-update.yml
    permissions:
      contents: write
      pull-requests: write
    with:
      loader: .[buckets]
      manifest: manifests/flashinfer.toml
      flashinfer: latest
      store: ${{ vars.KERNEL_STORE }}
      stores: ${{ vars.KERNEL_STORE }}
      branch: kernel-update-flashinfer
    secrets:
      store-environment: ${{ secrets.KERNEL_STORE_WRITER }}

  reference:
    if: vars.KERNEL_STORE && github.event_name != 'pull_request'
    uses: ./.github/workflows/kernel-update.yml
    permissions:
      contents: write
      pull-requests: write
    with:
      loader: .[buckets,publish,triton]
      manifest: manifests/reference.toml
      build: |
        families/add_rmsnorm
        families/batched_gemm
        families/fmha
        families/gdn_prefill
      store: ${{ vars.KERNEL_STORE }}
      stores: ${{ vars.KERNEL_STORE }}
      branch: kernel-update-reference
    secrets:
      store-environment: ${{ secrets.KERNEL_STORE_WRITER }}
