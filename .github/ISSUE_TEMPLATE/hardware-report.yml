name: Hardware report
description: Tell us how anetrain behaves on your Mac, whether or not it works.
title: "Report from "
labels: [hardware report]
body:
  - type: markdown
    attributes:
      value: |
        We have no Mac, so your report can confirm or correct the rules that anetrain follows.
        Stop any run that is using the Neural Engine, plug the Mac in, and run this for a few minutes:

        ```sh
        anetrain doctor --out report.json
        ```

        The file has anetrain's version, your chip and macOS version, the probes and the benchmarks.
        It holds no name, path or serial number.
  - type: textarea
    id: report
    attributes:
      label: The report
      description: Drag `report.json` here. If the command failed, paste what it printed.
    validations:
      required: true
  - type: input
    id: mac
    attributes:
      label: Your Mac
      placeholder: MacBook Air, M4, 16 GB
    validations:
      required: true
  - type: textarea
    id: run
    attributes:
      label: What happened in your own runs
      description: The command, and any notice or error. Leave out data that is private.
