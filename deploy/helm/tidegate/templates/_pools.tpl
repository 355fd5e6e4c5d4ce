{{/*
The values of each DaemonSet, as `pools` in JSON: one for each pool, and a last for all other nodes. Each also has
`pool`, its pool's name, and `daemonSet`, its own. A node belongs to the first pool that matches it.
*/}}
{{- define "tidegate.pools" -}}
{{- $all := list }}
{{- $names := list }}
{{- $required := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" dict (.Values.affinity | default dict) }}
{{- /* A node must match one of these terms, and all of that term's expressions. */}}
{{- $terms := $required.nodeSelectorTerms | default (list dict) }}
{{- range $pool := append (.Values.pools | default list) (dict "name" "") }}
  {{- if has $pool.name $names }}
    {{- fail (printf "pools: two are called %q" $pool.name) }}
  {{- end }}
  {{- $values := deepCopy (omit $.Values "pools") }}
  {{- if $pool.maxSurge }}
    {{- $_ := unset $values "updateStrategy" }}
  {{- end }}
  {{- range $key, $value := omit $pool "name" }}
    {{- if has $key (list "extraArgs" "extraEnv" "extraVolumes" "extraVolumeMounts") }}
      {{- $value = concat (get $values $key | default list) $value }}
    {{- else if has $key (list "config" "image" "nodeSelector" "podAnnotations" "podLabels") }}
      {{- $value = mergeOverwrite (get $values $key | default dict) (deepCopy $value) }}
    {{- end }}
    {{- $_ := set $values $key $value }}
  {{- end }}
  {{- if $names }}
    {{- $own := dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms)) }}
    {{- $_ := set $values "affinity" (mergeOverwrite ($values.affinity | default dict) $own) }}
  {{- end }}
  {{- $_ := set $values "pool" $pool.name }}
  {{- $_ := set $values "daemonSet" (list (include "tidegate.fullname" $) $pool.name | compact | join "-") }}
  {{- $all = append $all $values }}
  {{- $names = append $names $pool.name }}

  {{- /* Later pools get the nodes that differ from this one's selector in any label. */}}
  {{- $others := list }}
  {{- range $key, $value := $pool.nodeSelector }}
    {{- range $term := $terms }}
      {{- $expressions := append ($term.matchExpressions | default list) (dict "key" $key "operator" "NotIn" "values" (list $value)) }}
      {{- $others = append $others (set (deepCopy $term) "matchExpressions" (uniq $expressions)) }}
    {{- end }}
  {{- end }}
  {{- if gt (len $others) 256 }}
    {{- fail (printf "pools: keeping later pools off the nodes of %q takes over 256 affinity terms; select each pool by one label" $pool.name) }}
  {{- end }}
  {{- $terms = $others }}
{{- end }}
{{- toJson (dict "pools" $all) }}
{{- end }}
