# What bash reads on its input, as BASH_ENV, before a command that has the session's state.
# `shell_script.py` adds the calls of these functions, and reads the reports.

# Output goes to the pipe of the errors, and reports to the other one, as 253. While a group is
# redirected, 10 is the shell's own copy of that pipe, which no program inherits. Nor is a copy.
{ exec 253>&10; } >&2 || exec 253>&1
exec >&2 </dev/null

# Print the variables, functions and aliases, and leave $? as it is.
__quire_report() {
    \set -- "$?"
    \unset -f builtin
    if [[ -p /dev/fd/253 ]]; then
        {
            builtin printf '\0variables\n'
            builtin declare -p
            builtin printf '\0'
            builtin declare -f
            builtin printf '\0'
            builtin alias -p
            builtin printf '\0'
        } >&253
    fi
    builtin return "$1"
}

# -- helpers --
# These come after the first report, and are removed before the command runs.

# Report when the shell exits, before any trap of the command's own. `&&` disarms `set -e`.
__quire_on_exit='{ __quire_report && ((1)); } 2>&-'
__quire_report_on_exit() {
    builtin trap -- "$__quire_on_exit" EXIT
    trap() {
        [[ $BASH_SUBSHELL == 0 ]] || { builtin trap "$@"; builtin return; }
        builtin local __quire_status=0
        [[ ${1-} == -- ]] && builtin shift
        case " ${*:2} " in
        # These two work differently in a function, so later calls go straight to the builtin.
        *" ERR "* | *" DEBUG "*) builtin unset -f trap ;;
        # The return from this function must only set the trap.
        " RETURN ")
            builtin unset -f trap
            builtin set -- "builtin trap -- $(builtin printf %q "$1") RETURN" RETURN
            ;;
        esac
        builtin trap "$@" || __quire_status=$?
        builtin eval "builtin set -- $(builtin trap -p EXIT)"
        [[ ${3-} == *__quire_report* ]] || builtin trap -- "${__quire_on_exit-}"$'\n'"${3-}" EXIT
        builtin return "$__quire_status"
    }
}

# Tell whether a name means something to the shell itself.
__quire_is_internal() {
    builtin declare -F -- "$1" || builtin alias -- "$1" || builtin enable -- "$1"
}

# Tell whether a function or an alias of this name could stand in for what a check runs.
__quire_could_fake_check() {
    case $1 in
    module | ml | conda | mamba | micromamba | spack) builtin return 1 ;;
    pytest | python* | ctest | cmake | make | gmake | ninja | meson | cargo | go | fpm | npm) ;;
    mvn | gradle | ruff | mypy | uv | */* | command_not_found_handle) ;;
    *) builtin type -f -- "$1" ;;
    esac
}

# Define a function that sources a tool's own definition when it is first called.
__quire_on_first_use() {
    builtin declare -F "$1" || builtin eval "$1() { : __quire_; unset -f $1; $2; $1 \"\$@\"; }"
}

__quire_remove_helpers() {
    builtin unset -f __quire_report_on_exit __quire_is_internal __quire_could_fake_check \
        __quire_on_first_use __quire_define_tools __quire_remove_helpers
}

# Define what a person's start-up files would have.
__quire_define_tools() {
    if [[ -f ${MODULESHOME-}/init/bash ]]; then
        __quire_on_first_use module '. "$MODULESHOME/init/bash"'
    elif [[ ${LMOD_CMD-} ]]; then
        __quire_on_first_use module 'module() { eval "$("$LMOD_CMD" bash "$@")"; }'
    fi
    if [[ ${MODULESHOME-}${LMOD_CMD-} ]]; then
        __quire_on_first_use ml '. "${MODULESHOME:-${LMOD_CMD%/*/*}}/init/bash"'
        builtin export -f module ml # for scripts
    fi
    [[ ${CONDA_EXE-} ]] && __quire_on_first_use conda '. "${CONDA_EXE%/*/*}/etc/profile.d/conda.sh"'
    [[ ${MAMBA_EXE-} == */mamba || ${MAMBA_EXE-} == */micromamba ]] &&
        __quire_on_first_use "${MAMBA_EXE##*/}" 'eval "$("$MAMBA_EXE" shell hook --shell bash)"'
    [[ ${SPACK_ROOT-} ]] && __quire_on_first_use spack '. "$SPACK_ROOT/share/spack/setup-env.sh"'
}
