# Copy this to .github/workflows/. It needs a runner that has rankcheck and keeps its disk.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept this run's speed as the new normal
        type: boolean
        default: false

permissions:
  contents: read

concurrency: nightly

jobs:
  rankcheck:
    runs-on: self-hosted
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5

      - name: Keep the runs outside the checkout, which is cleaned every night
        run: echo "NIGHTS=$HOME/rankcheck-nights/$GITHUB_REPOSITORY" >> "$GITHUB_ENV"

      - name: Run, compare with the last good night, and judge the history
        env:
          ACCEPT: ${{ inputs.accept }}
        run: |
          nights=${NIGHTS:-$PWD/reports/nights}
          tonight=$nights/$(date -u +%Y-%m-%d-%H%M%S)
          ran=0 compared=0 trend=0
          mkdir -p reports && ln -sfn "$tonight" reports/tonight

          rankcheck run collectives --repeat auto --out "$tonight" || ran=$?
          [ -d "$tonight" ] || exit "$ran"

          if [ "${ACCEPT:-}" = true ]; then
            ln -sfn "$tonight" "$nights/accepted"
          elif [ -e "$nights/last-good" ]; then
            rankcheck report "$tonight" --baseline "$nights/last-good" --format html,junit,markdown
            rankcheck compare "$nights/last-good" "$tonight" || compared=$?
          fi
          if [ "$ran" -le 1 ] && [ "$compared" = 0 ]; then
            ln -sfn "$tonight" "$nights/last-good"
          fi

          accepted=$(readlink "$nights/accepted" || true)
          rankcheck history "$nights" ${accepted:+--accept "$accepted"} \
            --out "$tonight" --junit "$tonight/history.xml" || trend=$?
          exit $((ran ? ran : compared ? compared : trend))

      - name: Show the report on the job's page
        if: ${{ !cancelled() }}
        run: cat reports/tonight/report.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: rankcheck
          path: reports/tonight/
