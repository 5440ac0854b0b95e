#!/usr/bin/env bash
# Takes a note if a program of a pipeline has crashed. Its reader has not yet seen the end of its output.
# $1: its exit status, which is not 0. $2: its text. $3: under bash, the last command that it ran.
status=$1 program=$3
[[ $program && $program != 'trap '* ]] || program=$2

# Its reader has left, as head does. Each language ends in its own way then, so the pipe is asked.
((status == 141)) && exit 0
[[ -p /dev/stdout ]] && read -t 0 <&1 && exit 0

leaders='([[:alnum:]_]+=[^ ]* +|([^ ]*/)?(env|command|nice|timeout|stdbuf|xargs|git) +|[-0-9][^ ]* +)*([^ ]*/)?'
searches='[a-z]*grep|rg'
answers="$searches|diff|cmp|test|\[|\[\[|let|expr|read|which|type|while|until|for|if|case|\{"
says_no="^($leaders($answers)( |\$)|command -v |\(\()"
finds_nothing="^xargs .*[ /]?($searches) "
((status == 1)) && [[ $program =~ $says_no ]] && exit 0
((status == 123)) && [[ $program =~ $finds_nothing ]] && exit 0

echo "$status $2" >>"$STO_CRASHES"
exit 0
