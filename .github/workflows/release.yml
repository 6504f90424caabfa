name: release

on:
  push:
    tags: ["trainboost*-v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - run: .ci/run

  wheels:
    uses: ./.github/workflows/wheels.yml
    with:
      tag: ${{ github.ref_name }}

  publish:
    needs: [test, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/checkout@v5
        with: { ref: gh-pages, path: site, persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - uses: actions/download-artifact@v5
        with: { path: dist, merge-multiple: true }
      - run: scripts/build-index dist site
      # If another release got there first, the push is refused and nothing is lost. Run this job again.
      - working-directory: site
        env:
          TOKEN: ${{ github.token }}
        run: |
          git add --all
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --allow-empty --message "Publish $GITHUB_REF_NAME"
          git push "https://x-access-token:$TOKEN@github.com/$GITHUB_REPOSITORY" HEAD:gh-pages
