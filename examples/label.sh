#!/bin/sh
# Labels each row of a table with one of two words. After a stop, the same command goes on where it was.
#
# pip install 'mirgemm[tables,structured]' && examples/label.sh [MODEL]

mirgemm generate "${1:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
    --input "$(dirname "$0")/reviews.csv" --prompt-column question --output labelled.csv \
    --choice positive --choice negative --temperature 0 --deterministic --max-model-len 256 &&
    cat labelled.csv
