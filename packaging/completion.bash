# Bash completion for gpufusectl. Commands and options are read from its own help.

_gpufusectl_offer() {
    mapfile -t COMPREPLY < <(compgen -W "$1" -- "$current")
}

_gpufusectl() {
    local program=$1 current=$2 previous=$3 command=("${COMP_WORDS[1]}")
    [[ ${command[0]} == cache ]] && command+=("${COMP_WORDS[2]}")
    COMPREPLY=()
    if ((COMP_CWORD == 1)); then
        _gpufusectl_offer "$("$program" --help | awk '/^  [a-z]/ && $1 != "gpufusectl" {print $1}' | uniq)"
    elif ((COMP_CWORD == ${#command[@]})); then
        _gpufusectl_offer "$("$program" --help | awk '/^  cache/ {print $2}')"
    elif [[ $previous == --target ]]; then
        _gpufusectl_offer "portable cpu nvidia-sm80 nvidia-sm90"
    elif [[ $previous == --level ]]; then
        _gpufusectl_offer "rapid normal exhaustive"
    elif [[ $previous == --precision ]]; then
        _gpufusectl_offer "tf32 f16"
    elif [[ $previous == --device ]]; then
        _gpufusectl_offer "gpu cpu"
    elif [[ $current == -* ]]; then
        _gpufusectl_offer "$("$program" "${command[@]}" --help 2>/dev/null | awk '/^  -/ {print $1}')"
    fi
}

# Where nothing is offered, the shell completes a file's name.
complete -o default -F _gpufusectl gpufusectl
