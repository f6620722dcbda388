# SPDX-License-Identifier: GPL-2.0
# Reads the kernel crate's bindings and tells bindgen to reuse the types that they define.
# Forward declarations, whose one field is a placeholder, and bindgen's own types do not count.
# Names share patterns, since bindgen is ten times slower with thousands of those.

name != "" {
	if ($0 !~ /_(unused|address):/ && name !~ /^_+[Bb]indgen|^__Incomplete/)
		printf "%s%s", count++ % 500 ? "|" : "\n--blocklist-type ", name
	name = ""
}

/^pub (struct|union) / {
	name = $3
	sub(/[^A-Za-z0-9_].*/, "", name)
}
