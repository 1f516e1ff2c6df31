//! What is known of UCX's configuration keys that memferry has no setting for. Keys have no `UCX_` prefix here.

/// The first words of the keys of UCX 1.13 to 1.22. The rest of a key changes too often from release to release.
const FIRST_WORDS: &str = "\
    ACC ADAPTIVE ADDR ADDRESS AF ALLOC AR ASYNC ATOMIC BCOPY BISTRO BRIDGE BUILTIN BW CACHE CM CMA COMPACT CONN \
    CONNECT COUNTER CQE CUDA D2H DC DCI DCIS DCT DDP DEBUG DEVICE DIR DIRECT DISTANCE DLOPEN DM DMABUF DYNAMIC ECE \
    ENABLE EP ERROR ETH EVENTS EXP EXTRA FAILURE FC FENCE FIFO FLID FLUSH FORK FULL GAUDI GDA GDB GDR GGA GID GPU \
    GVA H2D HANDLE HOP HUGETLB IB INDIRECT IS KEEPALIVE KEEPCNT KEEPIDLE KEEPINTVL KNEM LAG LAT LID LINGER LISTENER \
    LOG MALLOC MAX MEM MEMORY MEMTRACK MEMTYPE MIN MLX5 MM MMAP MMIO MODULE MODULES MPOOL MULTI NET NODE NODELAY NT \
    NUM ODP OOO OVERHEAD PATH PCI PKEY PLUGIN PORT POSIX PREF PREFER PRINT PRIV PROFILE PROTO PROTOS PUT QUOTA RAND \
    RC RCACHE RCVBUF RDMA RECOVERY RECV REG RESERVED RESOLVE RESOURCE RETAIN RETRY REUSEADDR REVERSE RKEY RMA RNDV \
    RNR ROCE ROCM RX SA SCOPY SEG SELECT SELF SEND SENDV SHARED SHM SIGPOOL SINGLE SL SM SMKEY SNDBUF SOCKADDR \
    SOURCE SRD SRQ STATS SUBNET SYN SYSV TCP TIMEOUT TIMER TLS TM TOPO TRAFFIC TX UD UGNI UNIFIED USE USER VFS WARN \
    WIREUP XGVMI XPMEM ZCOPY ZE";

/// UCX takes a key of its RDMA transports under each of these.
const RDMA_PREFIXES: [&str; 9] =
    ["IB_", "RC_VERBS_", "RC_MLX5_", "RC_", "DC_MLX5_", "DC_", "UD_VERBS_", "UD_MLX5_", "UD_"];

pub(super) fn may_exist(key: &str) -> bool {
    FIRST_WORDS.split(' ').any(|word| key.split('_').next() == Some(word))
}

/// For a key that a site sets to make jobs work at all, what to do or expect instead. `None` for one that only tunes UCX.
pub(super) fn advice_if_ignored(key: &str) -> Option<String> {
    let of_rdma = RDMA_PREFIXES.iter().find_map(|prefix| key.strip_prefix(prefix));
    let advice = match of_rdma.unwrap_or(key) {
        field @ ("GID_INDEX" | "TRAFFIC_CLASS" | "PKEY" | "SL") => {
            return Some(format!("use UCX_IB_{field}"));
        }
        "ADDR_TYPE"
        | "IS_GLOBAL"
        | "SUBNET_PREFIX"
        | "HOP_LIMIT"
        | "LID_PATH_BITS"
        | "REVERSE_SL"
        | "GID_NDEV"
        | "ROCE_LOCAL_SUBNET"
        | "ROCE_SUBNET_PREFIX_LEN"
        | "ROCE_SUBNETS"
        | "ROCE_REACHABILITY_MODE"
        | "RDMA_CM_SOURCE_ADDRESS" => {
            "choose RDMA ports by UCX_NET_DEVICES and addresses by UCX_IB_GID_INDEX"
        }
        "PATH_MTU" => "the MTU is that of the ports",
        "TIMEOUT" | "RETRY_COUNT" | "RNR_TIMEOUT" | "RNR_RETRY_COUNT" => {
            "RDMA's timeouts and retries are fixed"
        }
        "GPU_DIRECT_RDMA" => "GPUDirect RDMA is used wherever it works",
        "PCI_RELAXED_ORDERING" | "FORK_INIT" => "memferry decides that by itself",
        "TCP_AF_PRIO" | "TCP_BRIDGE_ENABLE" | "TCP_EP_BIND_SRC_ADDR" | "TCP_PREFER_DEFAULT" => {
            "choose interfaces by UCX_NET_DEVICES"
        }
        "KEEPALIVE_INTERVAL" | "TCP_KEEPIDLE" | "TCP_KEEPCNT" | "TCP_KEEPINTVL" | "TCP_USER_TIMEOUT" => {
            "use MEMFERRY_KEEPALIVE_TIMEOUT"
        }
        "TCP_SYN_CNT" | "TCP_CM_SYN_CNT" | "TCP_MAX_CONN_RETRIES" | "RDMA_CM_TIMEOUT" => {
            "use MEMFERRY_CONNECT_TIMEOUT"
        }
        "POSIX_DIR" => "containers get shared memory through MEMFERRY_SOCKET_DIR",
        "POSIX_USE_PROC_LINK" => "shared memory needs no access to /proc",
        "RNDV_SCHEME" => "memferry chooses who copies; `memferry explain` shows how",
        "LOG_FILE" => "logs go to standard error",
        _ => return None,
    };
    Some(advice.to_owned())
}

/// False if the key takes a size and the value is not one. UCX writes sizes like `8K`, `2MiB`, `inf`, or
/// `host:512K,cuda:4M`.
pub(super) fn accepts(key: &str, value: &str) -> bool {
    let is_size = |entry: &str| {
        let size = entry.rsplit(':').next().unwrap_or_default().trim().to_lowercase();
        let unit = size.trim_start_matches(|c: char| c.is_ascii_digit());
        let is_unit =
            matches!(unit.trim().trim_end_matches('b').trim_end_matches('i'), "" | "k" | "m" | "g" | "t");
        (unit.len() < size.len() && is_unit) || matches!(&size[..], "inf" | "auto")
    };
    !key.ends_with("_SIZE") || value.split(',').all(is_size)
}
