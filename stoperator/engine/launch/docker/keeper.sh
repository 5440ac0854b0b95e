# The container's first process. It answers each request with a line, and the container ends with its stdin.
# $1: the seconds without a request after which it takes the client for gone.
unset LC_ALL LANG
set -o pipefail

for tool in cat chmod cp dd mkdir rm tar; do
    command -v $tool >/dev/null || missing+=" $tool"
done
page=$(getconf PAGESIZE 2>/dev/null) || page=4096
exec 4>/tmp/probe 5>/dev/shm/probe
rm /tmp/probe /dev/shm/probe

load() {
    [[ -z $missing ]] || { echo "the image lacks:$missing" >&2; exit; }
    rm -rf /sto/* && dd bs=64k count="$1" iflag=count_bytes,fullblock status=none | tar -xof - -C /sto || exit
    echo loaded
}

# Builtins only, because a script may have taken every process id.
measure() {
    local total=0 largest=0 tasks=0 is_full=0 kills=0 process score stat file name count
    for process in /proc/[0-9]*; do
        # This score tells the script's processes from ours.
        read -r score <$process/oom_score_adj && ((score == 1000)) || continue
        stat=
        read -r -d '' stat <$process/stat
        set -- ${stat##*) }
        (($# > 22)) && ((tasks += ${18}, total += ${22}, largest = ${22} > largest ? ${22} : largest))
    done
    for file in /proc/self/fd/{4,5}; do
        echo >$file && : >$file || is_full=1
    done
    for file in /sys/fs/cgroup/memory{.events,/memory.oom_control}; do
        while read -r name count; do
            [[ $name == oom_kill ]] && kills=$count
        done <$file
    done
    echo $((total * page)) $((largest * page)) $tasks $is_full $kills
} 2>/dev/null

while read -r -t "$1" request size; do
    case $request in
        load) load "$size" ;;
        measure) measure ;;
    esac
done
