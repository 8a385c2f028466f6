# Reusable. Builds, imports or records kernels, publishes them, and proposes their pins in one pull request.
# The job that runs compilers and holds the store's credentials cannot write to the repository.
name: Kernel update

on:
  workflow_call:
    inputs:
      loader:
        description: What pip installs artifact-loader from, such as git+https://HOST/PATH@COMMIT
        type: string
        required: true
      manifest:
        description: The manifest's path in the repository
        type: string
        required: true
      requirements:
        description: Requirements files, one to a line. The default is those beside the manifest
        type: string
        default: ""
      store:
        description: The store to publish to. A folder in the repository joins the pull request
        type: string
        required: true
      build:
        description: The family.toml files to build, one to a line
        type: string
        default: ""
      import:
        description: A wheel, a tree or the URL of a FlashInfer repository to import
        type: string
        default: ""
      import-wheel:
        description: A wheel for pip to download and for us to import, such as flashinfer-cubin
        type: string
        default: ""
      flashinfer:
        description: Import what this FlashInfer pins, as latest, a version or a path; by default from its repository
        type: string
        default: ""
      index-url:
        description: The package index that has the wheel to import
        type: string
        default: ""
      prefix:
        description: What goes before the name of each imported family
        type: string
        default: ""
      exclude:
        description: Rows or files to leave out of an import, one pattern to a line
        type: string
        default: ""
      record:
        description: A shell command to run and record. It needs a runner with a GPU
        type: string
        default: ""
      arch:
        description: Further architectures to build the recorded kernels for, split by commas
        type: string
        default: ""
      runner:
        description: The label of the runner that publishes
        type: string
        default: ubuntu-24.04
      stores:
        description: Stores that replace the manifest's, split by commas
        type: string
        default: ""
      artifacts:
        description: A FlashInfer artifacts.py whose pins move too, or say what to import from a URL
        type: string
        default: ""
      branch:
        description: The pull request's branch, which each run overwrites
        type: string
        default: kernel-update
    secrets:
      store-environment:
        description: NAME=VALUE lines with the credentials to write the store
      signing-key:
        description: An Ed25519 private key in PEM form, to sign the new manifest
      token:
        description: Opens the pull request in place of GITHUB_TOKEN, so that its checks start unasked

permissions: {}

defaults:
  run:
    shell: bash

concurrency:
  group: kernel-update-${{ inputs.branch }}

jobs:
  publish:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    permissions:
      contents: read
    outputs:
      proposal: ${{ steps.patch.outputs.proposal }}
    env:
      MANIFEST: ${{ inputs.manifest }}
      ARTIFACTS: ${{ inputs.artifacts }}
      STORE: ${{ inputs.store }}
      INDEX_URL: ${{ inputs.index-url }}
      ARTIFACT_LOADER_STORES: ${{ inputs.stores }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          lfs: true
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
      - name: Install artifact-loader
        env:
          LOADER: ${{ inputs.loader }}
        run: |
          if [[ $LOADER =~ ^[a-z+]+:// ]]; then LOADER="artifact-loader[publish,sign] @ $LOADER"; fi
          pip install --quiet -- "${LOADER:?the input loader is empty}"
      - name: Download the wheel
        if: inputs.import-wheel
        env:
          WHEEL: ${{ inputs.import-wheel }}
        run: |
          pip download --quiet --no-deps --only-binary=:all: --dest "$RUNNER_TEMP/wheel" \
            ${INDEX_URL:+--index-url="$INDEX_URL"} -- "$WHEEL"
      - name: Publish, prove and move the pins
        env:
          BUILD: ${{ inputs.build }}
          IMPORT: ${{ inputs.import }}
          FLASHINFER: ${{ inputs.flashinfer }}
          PREFIX: ${{ inputs.prefix }}
          EXCLUDE: ${{ inputs.exclude }}
          RECORD: ${{ inputs.record }}
          ARCH: ${{ inputs.arch }}
          REQUIREMENTS: ${{ inputs.requirements }}
          STORE_ENVIRONMENT: ${{ secrets.store-environment }}
        run: |
          while IFS='=' read -r name value; do
            echo "::add-mask::$value" && export "$name=$value"
          done < <(grep '=' <<<"${STORE_ENVIRONMENT//$'\r'/}")
          mapfile -t specs < <(grep . <<<"$BUILD")
          mapfile -t requirements < <(grep . <<<"$REQUIREMENTS")
          mapfile -t excluded < <(grep . <<<"$EXCLUDE")
          shopt -s nullglob
          sources=(${IMPORT:+"$IMPORT"} "$RUNNER_TEMP"/wheel/*.whl)
          if [ -z "${specs[*]}${sources[*]}$FLASHINFER$RECORD" ]; then
            echo "::error::Give one of the inputs build, import, import-wheel, flashinfer and record."
            exit 1
          fi
          published="$RUNNER_TEMP/published.toml"
          cp -- "$MANIFEST" "$published" # Its pins tell the publisher which blocks to reuse.
          if [ "${#specs[@]}" != 0 ]; then
            kernel-meta publish --store="$STORE" --manifest="$published" -- "${specs[@]}"
          fi
          import=(kernel-meta import --store="$STORE" --manifest="$published" --prefix="$PREFIX"
            "${excluded[@]/#/--exclude=}")
          for source in "${sources[@]}"; do
            pins=$FLASHINFER
            # A repository's files are known only from pins. A wheel or a tree moves those pins.
            if [[ $source == *://* ]]; then pins=${pins:-$ARTIFACTS}; fi
            "${import[@]}" ${pins:+--artifacts="$pins"} -- "$source"
          done
          if [ -n "$FLASHINFER" ] && [ "${#sources[@]}" = 0 ]; then
            "${import[@]}" --flashinfer="$FLASHINFER" ${INDEX_URL:+--index-url="$INDEX_URL"}
          fi
          if [ -n "$RECORD" ]; then
            IFS=', ' read -ra devices <<<"$ARCH"
            kernel-meta record --store="$STORE" --manifest="$published" "${devices[@]/#/--arch=}" \
              -- bash -eo pipefail -c "$RECORD"
          fi
          kernel-meta bump --github --manifest="$MANIFEST" --to="$published" ${ARTIFACTS:+--artifacts="$ARTIFACTS"} \
            --title-file="$RUNNER_TEMP/proposal/title" --body-file="$RUNNER_TEMP/proposal/body.md" \
            -- "${requirements[@]}"
      - name: Sign the manifest
        env:
          KEY: ${{ secrets.signing-key }}
        run: |
          if [ -z "$KEY" ] || [ ! -e "$RUNNER_TEMP/proposal/title" ]; then exit 0; fi
          artifact-sync sign --manifest="$MANIFEST" --key=<(printenv KEY)
          git add -- "$MANIFEST.sig"
          sed -i '/^note: the manifest must be signed again$/d' "$RUNNER_TEMP/proposal/body.md"
      - name: Make the patch
        id: patch
        run: |
          [ -e "$RUNNER_TEMP/proposal/title" ] || exit 0
          git add -- "$MANIFEST" ${ARTIFACTS:+"$ARTIFACTS"}
          if [[ -d $STORE && $(realpath -- "$STORE") == "$(pwd -P)"/* ]]; then git add -- "$STORE"; fi
          git diff --cached --binary >"$RUNNER_TEMP/proposal/patch"
          echo "proposal=kernel-update-$(git write-tree)-$GITHUB_RUN_ATTEMPT" >>"$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: steps.patch.outputs.proposal
        with:
          name: ${{ steps.patch.outputs.proposal }}
          path: ${{ runner.temp }}/proposal
          retention-days: 1

  propose:
    needs: publish
    if: needs.publish.outputs.proposal
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          token: ${{ secrets.token || github.token }}
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: ${{ needs.publish.outputs.proposal }}
          path: ${{ runner.temp }}/proposal
      - name: Open or update the pull request
        env:
          GH_TOKEN: ${{ secrets.token || github.token }}
          BRANCH: ${{ inputs.branch }}
          BASE: ${{ github.ref_name }}
          DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
        run: |
          if [ "$BRANCH" = "$BASE" ] || [ "$BRANCH" = "$DEFAULT_BRANCH" ]; then
            echo "::error::The input branch must name a branch that only this workflow uses."
            exit 1
          fi
          proposal="$RUNNER_TEMP/proposal"
          git apply --index --whitespace=nowarn "$proposal/patch"
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --quiet --file "$proposal/title"
          git push --force origin "HEAD:refs/heads/$BRANCH"
          # A fork's pull request may have a branch of the same name.
          number=$(gh pr list --head="$BRANCH" --state=open --json=number,isCrossRepository \
            --jq='map(select(.isCrossRepository | not))[0].number // empty')
          text=(--base="$BASE" --title="$(<"$proposal/title")" --body-file="$proposal/body.md")
          if [ -n "$number" ]; then
            gh pr edit "$number" "${text[@]}"
          else
            gh pr create --head="$BRANCH" "${text[@]}"
          fi
