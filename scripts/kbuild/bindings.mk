# SPDX-License-Identifier: GPL-2.0
# Generates the bindings of ib_core, on top of those of the kernel crate.
# Each file gets its name once it is whole, or a killed build would leave one that looks up to date.

quiet_cmd_rdma_known_types = GEN     $@
      cmd_rdma_known_types = $(AWK) -f $(src)/scripts/kbuild/known-types.awk $< > $@.new; \
	mv $@.new $@

$(obj)/known-types: $(objtree)/rust/bindings/bindings_generated.rs \
		$(src)/scripts/kbuild/known-types.awk FORCE
	$(call if_changed,rdma_known_types)

# libclang gets only the flags that decide layout, so a tree built by gcc works too.
rdma_bindgen_cflags = -Wp,-MMD,$(depfile) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) \
	-include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -std=% -m64 -fshort-wchar -funsigned-char -fms-%,$(_c_flags)) \
	$(basename_flags) $(modname_flags) -O2 -w -fno-builtin -D__BINDGEN__ -DMODULE

# The opaque types are those whose layout bindgen gets wrong. Its layout assertions stay on, to
# catch any other.
quiet_cmd_rdma_bindgen = BINDGEN $@
      cmd_rdma_bindgen = $(BINDGEN) $< -o $@.new --rust-target 1.85 --use-core \
	--ctypes-prefix ffi --with-derive-default --no-debug '.*' --no-doc-comments \
	--no-prepend-enum-name --default-non-copy-union-style manually_drop \
	--allowlist-file '.*/include/(uapi/)?rdma/.*' --allowlist-function 'rdma_helper_.*' \
	--opaque-type ib_user_mad_reg_req --opaque-type sock --opaque-type 'socket_lock_t.*' \
	--blocklist-type '__kernel_s?size_t' $$(cat $(obj)/known-types) -- $(rdma_bindgen_cflags); \
	mv $@.new $@

$(obj)/rdma_generated.rs: $(src)/$(ferro-rdma)/helpers.c $(obj)/known-types FORCE
	$(call if_changed_dep,rdma_bindgen)

$(obj)/$(ferro-rdma)/rdma_sys.o: private export RDMA_BINDINGS = $(abspath $(obj))/rdma_generated.rs
$(obj)/$(ferro-rdma)/rdma_sys.o: $(obj)/rdma_generated.rs

targets += known-types rdma_generated.rs
