name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  MOUNTWARDEN_DEBIAN_MIRROR: http://deb.debian.org/debian

jobs:
  plugin:
    name: the plugin for ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {platform: darwin-amd64, runner: macos-15, target: x86_64-apple-darwin}
          - {platform: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin}
          - {platform: windows-amd64, runner: windows-2025, target: x86_64-pc-windows-msvc}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95.0 --profile minimal --target ${{ matrix.target }}
      - run: cargo +1.95.0 build --release --locked -p mountwarden-kubectl --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: |
            target/${{ matrix.target }}/release/kubectl-mountwarden
            target/${{ matrix.target }}/release/kubectl-mountwarden.exe

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt,rust-src && rustup default 1.95.0
      - run: cargo xtask test

  publish:
    needs: [plugin, test]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      # cosign signs with this workflow's identity, so there is no key to keep.
      id-token: write
    env:
      # The repository's variable REGISTRY names where the image and the chart go, as HOST/OWNER.
      REGISTRY: ${{ vars.REGISTRY }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: target/programs
      - uses: sigstore/cosign-installer@v3
      - run: rustup toolchain install 1.95.0 --profile minimal --component rust-src && rustup default 1.95.0
      - name: Build
        run: |
          : "${REGISTRY:?set the variable REGISTRY of this repository}"
          version=${GITHUB_REF_NAME#v}
          echo "VERSION=$version" >>"$GITHUB_ENV"
          test "$(yq .appVersion deploy/chart/Chart.yaml)" = "$version"
          cargo xtask dist --arch amd64,arm64 --image "$REGISTRY/mountwarden:$version"
          cargo xtask plugin --programs target/programs \
            --url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - name: Publish and sign the image and the chart
        env:
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          skopeo copy --all --preserve-digests --digestfile target/digest \
            "oci-archive:target/dist/mountwarden-$VERSION-linux.oci.tar" "docker://$REGISTRY/mountwarden:$VERSION"
          cosign sign --yes --recursive "$REGISTRY/mountwarden@$(cat target/digest)"
          yq -i '.image.repository = strenv(REGISTRY) + "/mountwarden" | del(.nodeSelector["kubernetes.io/arch"])' \
            deploy/chart/values.yaml
          helm package deploy/chart --destination target/dist
          helm push target/dist/mountwarden-*.tgz "oci://$REGISTRY/charts" 2>&1 | tee target/pushed
          cosign sign --yes "$REGISTRY/charts/mountwarden@$(grep -o 'sha256:.*' target/pushed)"
      - name: Sign and publish the files
        working-directory: target/dist
        run: |
          rm SHA256SUMS
          sha256sum -- * >../SHA256SUMS
          mv ../SHA256SUMS .
          cosign sign-blob --yes --bundle SHA256SUMS.sigstore.json SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*
