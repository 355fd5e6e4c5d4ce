# `cargo xtask publish` fills this in, and attaches it to the release as tidegate.yaml.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: tidegate
spec:
  version: $VERSION
  homepage: $HOMEPAGE
  shortDescription: See traffic and draft network policy with Tidegate
  description: |
    Asks the Tidegate agent on every node, through the API server, and merges
    the answers: who talked to whom, what policy denied and why, what a change
    would break, and whether a policy is in force everywhere.
  caveats: |
    The plugin needs the right to exec in the agents' pods, which is as good as
    root on the nodes' networks. See docs/kubectl.md in the project.
  platforms: $PLATFORMS
