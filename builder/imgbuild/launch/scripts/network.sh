# shellcheck shell=sh disable=SC2016,SC2154
# Part of start.sh, in a job of several nodes: says which network it uses, and refuses TCP beside a faster one.
# It looks inside the container, since a site's hooks may have added libraries.

# imgbuild_has PATTERN...: sets `found` to the first library of such a name in the `directories`.
imgbuild_has() {
    for pattern; do
        for directory in $directories; do
            for found in "$directory"/$pattern; do [ ! -e "$found" ] || return 0; done
        done
    done
    return 1
}

# imgbuild_reaches MPI|NCCL KIND: whether it has the libraries for that network.
imgbuild_reaches() {
    [ "$1" != MPI ] || [ -z "$imgbuild_host_mpi" ] || return 0
    case $1:$2:$mpi_loads in
        NCCL:InfiniBand:* | NCCL:RoCE:* | MPI:EFA:*libfabric* | MPI:Slingshot:*libfabric*) ;;
        MPI:EFA:* | MPI:Slingshot:*) return 1 ;;
        MPI:*libucp* | MPI:*libfabric* | MPI:*libibverbs*) ;;
        NCCL:*) imgbuild_has 'lib[nr]ccl-net*.so' || [ -e "${NCCL_NET_PLUGIN-}" ] || return ;;
        *) return 1 ;;
    esac
    case $2 in
        Slingshot) imgbuild_has libcxi.so.1 ;;
        EFA) imgbuild_has libefa.so.1 && imgbuild_has libfabric.so.1 ;;
        *) imgbuild_has libibverbs.so.1 && imgbuild_has 'libibverbs/lib*.so' 'lib*-rdmav*.so' ;;
    esac
}

# imgbuild_tcp_chooser MPI|NCCL: prints the variable that makes it use TCP.
imgbuild_tcp_chooser() {
    if [ "$1" = NCCL ]; then set -- NCCL_IB_DISABLE NCCL_NET; else
        set -- UCX_TLS UCX_NET_DEVICES FI_PROVIDER I_MPI_OFI_PROVIDER I_MPI_FABRICS MPIR_CVAR_OFI_USE_PROVIDER OMPI_MCA_btl OMPI_MCA_pml
    fi
    for name; do
        eval "value=\${$name-}"
        case $name=,$value, in
            UCX_TLS=,^ib,* | UCX_TLS=,^*,ib,* | UCX_TLS=,^*rc*ud* | UCX_TLS=,^*ud*rc*) ;;
            UCX_TLS=*,ib,* | UCX_TLS=*,[rd]c[,_]* | UCX_TLS=*,ud[,_]*) continue ;;
            *=,^* | *=,, | UCX_NET_DEVICES=*:* | UCX_NET_DEVICES=,all, | OMPI_MCA_btl=*,openib,* | OMPI_MCA_btl=*,ofi,*) continue ;;
            NCCL_IB_DISABLE=,1, | NCCL_NET=,[Ss]ocket, | UCX_NET_DEVICES=* | OMPI_MCA_pml=,ob1, | *[,:]tcp[,\;]* | *,sockets,*) ;;
            *) continue ;;
        esac
        echo "$name=$value" && return
    done
}

# Prints the variables that make the image's MPI choose that network, for a shell to read.
imgbuild_mpi_settings() {
    case $1:$mpi:$mpi_loads in EFA:*.so.12:*libucp* | Slingshot:*.so.12:*libucp*) echo 'export MPIR_CVAR_CH4_NETMOD="${MPIR_CVAR_CH4_NETMOD-ofi}"' ;; esac
    # Debian's Open MPI turns UCX and libfabric off.
    [ -n "$imgbuild_host_mpi" ] || [ ! -r /etc/openmpi/openmpi-mca-params.conf ] || while read -r name _ value; do
        case $name$value in pml^ucx | osc^ucx* | mtl^ofi) echo "export OMPI_MCA_$name=\"\${OMPI_MCA_$name-}\"" ;; esac
    done </etc/openmpi/openmpi-mca-params.conf
}

imgbuild_check_network() {
    directories="/usr/lib/*-linux-gnu /usr/lib64 /usr/lib /usr/local/lib /opt/amazon/*/lib /opt/amazon/*/lib/*-gnu" users='' mpi='' mpi_loads=''
    IFS=:
    for directory in $PATH; do directories="${directory%/bin}/lib ${directory%/bin}/lib/python3*/*-packages/nvidia/nccl/lib $directories"; done
    for directory in ${LD_LIBRARY_PATH-} $imgbuild_library_directories; do directories="$directory $directories"; done
    unset IFS
    if imgbuild_has libmpi.so.12 libmpich.so.12 libmpi.so.40; then
        users=MPI mpi=$found mpi_loads=$(imgbuild_loads "$found")
        for word in $mpi_loads; do case $word in /*/*) directories="$directories ${word%/*}" ;; esac; done
        # Open MPI and Intel MPI load these while they run.
        if [ "$mpi" != "${mpi%.40}" ] || imgbuild_has 'lib*-fi.so' 'libfabric/lib*-fi.so'; then
            for word in libucp.so.0 libfabric.so.1; do ! imgbuild_has "$word" || mpi_loads="$mpi_loads $word"; done
        fi
    fi
    ! imgbuild_has 'lib[nr]ccl.so*' libtorch_cuda.so || users="$users NCCL"

    said='' is_allowed=$imgbuild_allow_tcp unused=''
    for user in $users; do
        chooser=$(imgbuild_tcp_chooser "$user") network=''
        [ -n "$chooser" ] || for port in $imgbuild_ports; do
            if imgbuild_reaches "$user" "${port%:*}"; then network=$port && break; fi
            [ "${port%:*}" = RoCE ] || unused=${unused:-$port}
        done
        if [ -n "$network" ]; then
            said="$said; ${network%:*} (${network#*:}) for $user" is_allowed=yes
            [ "$user" != MPI ] || imgbuild_mpi_settings "${network%:*}"
        elif [ -n "$chooser" ]; then
            said="$said; TCP for $user, as $chooser chooses" is_allowed=yes
        else
            said="$said; TCP for $user${imgbuild_ports:+, which has no libraries for ${imgbuild_ports%%:*}}"
        fi
    done
    if [ -n "$unused" ] && [ -z "$is_allowed" ]; then
        case ${unused%:*}:$users in
            InfiniBand:*) cure='Build it again from a recipe, or run `imgbuild adapt` on it, to add the verbs libraries' ;;
            *MPI*) cure="Use the site's MPI, with --setup 'module load ...' --host-mpi auto" ;;
            *) cure="Mount the site's libfabric and its NCCL plugin, aws-ofi-nccl, with --bind, and name them in LD_LIBRARY_PATH" ;;
        esac
        [ "${unused%:*}:${users% NCCL}" != InfiniBand:MPI ] || cure="$cure; or use the site's MPI, with --host-mpi"
        imgbuild_refuse "this node has ${unused%:*} (${unused#*:}), and the image has no libraries for it, so the job would use TCP at a fraction of the speed. $cure. To run anyway, pass --allow-tcp"
    fi
    [ -n "$imgbuild_ports" ] || said="${said:-; TCP}, since the node has no active InfiniBand, Slingshot or EFA port"
    said=${said:-; TCP, since the image has neither MPI nor NCCL}
    [ "${SLURM_PROCID:-0}" != 0 ] || echo "job: the network is ${said#; }" >&2
}
