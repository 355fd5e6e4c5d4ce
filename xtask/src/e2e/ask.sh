# A client pod. From its first moment it asks each ADDRESS:PORT in turn, and logs who answered.
while true; do
    for target; do
        answer=$(echo who | busybox nc -w "$TIMEOUT" "${target%:*}" "${target#*:}" 2> /dev/null)
        server=${answer%% *}
        echo "$target=${server:-nobody}"
    done
    busybox sleep 1
done
