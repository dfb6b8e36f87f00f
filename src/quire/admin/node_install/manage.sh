# Functions that keep the installs on a node. They run in the install folder, at the login host.
#
# installs/NAME           an install, named BUILD-DEPENDENCIES-PROCESSOR-PYTHON-RANDOM
# installs/NAME/files     what it consists of; written once it has passed its check
# installs/NAME/used/     a file for each host, which its launcher touches
# installs/NAME/holders   the jobs that may use it, once it has been replaced
# bin/quire-BUILD-PROCESSOR, bin/quire   links to launchers

# Print the installs with these dependencies from which no purge has taken a file.
list_whole() {
    for dir in installs/*-"$1"-*; do
        [ -s "$dir/files" ] || continue
        (cd "$dir" && while read -r file; do [ -e "$file" ] || exit 1; done <files) &&
            echo "${dir#installs/}"
    done
    true
}

# Give the install $2 the dependencies of $1, as hard links where the file system has them.
share_libraries() {
    cp -al "installs/$1/libs" "installs/$2/libs" 2>/dev/null ||
        { rm -rf "installs/$2/libs" && cp -R "installs/$1/libs" "installs/$2/libs"; }
}

# Point the link $2 at the install $1, in one step.
link() {
    ln -s "../installs/$1/bin/quire" "bin/.new-$$" && mv -f "bin/.new-$$" "bin/$2"
}

activate() {
    (cd "installs/$1" && find bin lib libs pyvenv.cfg -type f ! -name '*.pyc' >files.new &&
        mv files.new files && rm -f holders) && link "$1" "$2" && link "$1" quire
}

# Tell whether the install $1 may be in use. $jobs has the scheduler's, if $has_scheduler is set.
is_used() {
    case $processes in *"$1"*) return 0 ;; esac
    dir=installs/$1
    if [ -z "$has_scheduler" ]; then
        [ -n "$(find "$dir/used" -type f ! -name "$(uname -n)" -mtime -7)" ]
        return
    fi
    if [ ! -f "$dir/holders" ] || [ -n "$(find "$dir/used" -newer "$dir/holders")" ]; then
        printf '%s\n' "$jobs" >"$dir/holders" || return 0
    fi
    for job in $jobs; do grep -qxF -- "$job" "$dir/holders" && return 0; done
    return 1
}

# Remove what is not of the build $1 and not in use, and print `kept` or `removed` for each.
prune() {
    current=$(for each in bin/quire-"$1"-*; do readlink "$each"; done)
    processes=$({ ps -A -ww -o args= || cat /proc/[0-9]*/cmdline | tr '\0' ' '; } 2>/dev/null)
    for each in installs/*-*-*-*-*; do
        name=${each#installs/}
        case $current in *"$name"*) continue ;; esac
        if [ ! -f "$each/files" ]; then # cut short, or being made by another Quire
            [ -z "$(find "$each" -prune -mmin +720)" ] || rm -rf "$each"
        elif is_used "$name"; then
            echo kept
        else
            rm -f "$each/files" && rm -rf "$each" && echo removed
        fi
    done
    for each in bin/quire-*; do [ -e "$each" ] || rm -f "$each"; done
}
