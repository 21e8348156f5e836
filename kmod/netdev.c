// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * The net_device of both modules. The kernel has no Rust abstractions for one, so this file turns
 * its operations into calls of the mlx5_nic crate, and lends that crate socket buffers, pages and
 * NAPI. It knows nothing about the card.
 */

#include <linux/debugfs.h>
#include <linux/dma-mapping.h>
#include <linux/etherdevice.h>
#include <linux/ethtool.h>
#include <linux/if_vlan.h>
#include <net/dcbnl.h>
#include <net/page_pool/helpers.h>

#include "netdev.h"

#define MAX_CHANNELS 64U
#define HEADROOM (NET_SKB_PAD + NET_IP_ALIGN)

struct channel {
	struct napi_struct napi;
	struct page_pool *pool;
	unsigned int truesize;
	/* These are under the send queue's lock. */
	unsigned int done_packets, done_bytes;
	/* The send queue stays stopped until reshape() ends. */
	bool held;
	struct mlx5rs_fragment fragments[MAX_SKB_FRAGS];
} ____cacheline_aligned;

struct mlx5rs_netdev {
	struct net_device *dev;
	struct device *parent;
	const struct mlx5rs_device *card;
	struct mlx5rs_nic *nic;
	struct mlx5rs_nic_info info;
	u32 mbps;
	/* A channel that stops is about to be made anew, so the stack should keep its packets. */
	bool reshaping;

	struct workqueue_struct *workqueue;
	struct delayed_work periodic_service, requested_service;
	struct work_struct filter_work;

	struct dentry *debugfs;
	struct mutex report_lock;
	char report[160];

	struct channel channels[];
};

/* In skb->cb: the bus address of the head, and then of each fragment. */
struct mappings {
	dma_addr_t *all;
	dma_addr_t few[5];
};

#define MAPPINGS(skb) ((struct mappings *)(skb)->cb)
static_assert(sizeof(struct mappings) <= sizeof_field(struct sk_buff, cb));

static struct mlx5rs_nic *nic_of(const struct net_device *dev)
{
	return ((struct mlx5rs_netdev *)netdev_priv(dev))->nic;
}

static struct channel *channel_of(struct mlx5rs_netdev *priv, u16 index)
{
	return &priv->channels[index];
}

static struct netdev_queue *queue_of(struct mlx5rs_netdev *priv, u16 index)
{
	return netdev_get_tx_queue(priv->dev, index);
}

/* Sending */

static void unmap_skb(struct mlx5rs_netdev *priv, struct sk_buff *skb, unsigned int fragments)
{
	struct mappings *map = MAPPINGS(skb);

	dma_unmap_single(priv->parent, map->all[0], skb_headlen(skb), DMA_TO_DEVICE);
	for (unsigned int i = 0; i < fragments; i++)
		dma_unmap_page(priv->parent, map->all[i + 1],
			       skb_frag_size(&skb_shinfo(skb)->frags[i]), DMA_TO_DEVICE);
	if (map->all != map->few)
		kfree(map->all);
}

static int map_skb(struct mlx5rs_netdev *priv, struct sk_buff *skb, struct mlx5rs_fragment *out)
{
	unsigned int count = skb_shinfo(skb)->nr_frags;
	struct mappings *map = MAPPINGS(skb);
	dma_addr_t head;

	head = dma_map_single(priv->parent, skb->data, skb_headlen(skb), DMA_TO_DEVICE);
	if (dma_mapping_error(priv->parent, head))
		return -ENOMEM;
	map->all = map->few;
	if (count >= ARRAY_SIZE(map->few))
		map->all = kmalloc_array(count + 1, sizeof(head), GFP_ATOMIC | __GFP_NOWARN);
	if (!map->all) {
		dma_unmap_single(priv->parent, head, skb_headlen(skb), DMA_TO_DEVICE);
		return -ENOMEM;
	}
	map->all[0] = head;

	for (unsigned int i = 0; i < count; i++) {
		const skb_frag_t *frag = &skb_shinfo(skb)->frags[i];

		out[i].len = skb_frag_size(frag);
		map->all[i + 1] = skb_frag_dma_map(priv->parent, frag, 0, out[i].len, DMA_TO_DEVICE);
		if (dma_mapping_error(priv->parent, map->all[i + 1])) {
			unmap_skb(priv, skb, i);
			return -ENOMEM;
		}
		out[i].address = map->all[i + 1];
	}
	return 0;
}

static int post_skb(struct mlx5rs_netdev *priv, u16 index, struct sk_buff *skb)
{
	struct mlx5rs_frame frame = {
		.head = skb->data,
		.head_len = skb_headlen(skb),
		.fragments = priv->channels[index].fragments,
		.fragment_count = skb_shinfo(skb)->nr_frags,
		.mss = skb_shinfo(skb)->gso_size,
		.vlan = skb_vlan_tag_get(skb),
		.tagged = skb_vlan_tag_present(skb),
		.checksums = skb->ip_summed == CHECKSUM_PARTIAL,
	};
	int status = map_skb(priv, skb, priv->channels[index].fragments);

	if (status) {
		dev_core_stats_tx_dropped_inc(priv->dev);
		return status;
	}
	frame.address = MAPPINGS(skb)->all[0];
	status = mlx5rs_nic_transmit(priv->nic, index, &frame, skb);
	if (status < 0 || status == MLX5RS_WANTS_ONE_PIECE)
		unmap_skb(priv, skb, frame.fragment_count);
	return status;
}

static netdev_tx_t start_xmit(struct sk_buff *skb, struct net_device *dev)
{
	struct mlx5rs_netdev *priv = netdev_priv(dev);
	u16 index = skb_get_queue_mapping(skb);
	int status = post_skb(priv, index, skb);

	if (status == MLX5RS_WANTS_ONE_PIECE) {
		status = skb_linearize(skb);
		if (status)
			dev_core_stats_tx_dropped_inc(dev);
		else
			status = post_skb(priv, index, skb);
	}
	if (status < 0) {
		dev_kfree_skb_any(skb);
		mlx5rs_nic_flush(priv->nic, index);
		return NETDEV_TX_OK;
	}
	/* Completions take the queue's lock too, so the packet is still there. */
	skb_tx_timestamp(skb);
	if (status == MLX5RS_QUEUE_FULL)
		netif_tx_stop_queue(queue_of(priv, index));
	if (__netdev_tx_sent_queue(queue_of(priv, index), skb->len, netdev_xmit_more()))
		mlx5rs_nic_flush(priv->nic, index);
	return NETDEV_TX_OK;
}

static void stack_lock_sends(void *priv, u16 index)
{
	__netif_tx_lock_bh(queue_of(priv, index));
}

static void stack_unlock_sends(void *priv, u16 index)
{
	__netif_tx_unlock_bh(queue_of(priv, index));
}

static void stack_complete(void *priv, u16 index, void *packet, bool sent)
{
	struct channel *channel = channel_of(priv, index);
	struct sk_buff *skb = packet;

	unmap_skb(priv, skb, skb_shinfo(skb)->nr_frags);
	channel->done_packets++;
	channel->done_bytes += skb->len;
	if (sent)
		napi_consume_skb(skb, NAPI_POLL_WEIGHT);
	else
		dev_kfree_skb_any(skb);
}

static void stack_reclaimed(void *priv, u16 index, bool has_room)
{
	struct channel *channel = channel_of(priv, index);
	struct netdev_queue *queue = queue_of(priv, index);

	netdev_tx_completed_queue(queue, channel->done_packets, channel->done_bytes);
	channel->done_packets = channel->done_bytes = 0;
	if (has_room && netif_tx_queue_stopped(queue) && !channel->held)
		netif_tx_wake_queue(queue);
}

/* Receiving */

static void *stack_allocate(void *priv, u16 index, u64 *address)
{
	struct channel *channel = channel_of(priv, index);
	unsigned int offset;
	struct page *page;

	page = page_pool_dev_alloc_frag(channel->pool, &offset, channel->truesize);
	if (!page)
		return NULL;
	*address = page_pool_get_dma_addr(page) + offset + HEADROOM;
	return page_address(page) + offset;
}

static void stack_release(void *priv, u16 index, void *buffer)
{
	page_pool_put_full_page(channel_of(priv, index)->pool, virt_to_head_page(buffer), false);
}

static bool stack_deliver(void *priv, u16 index, void *buffer, const struct mlx5rs_received *frame)
{
	struct channel *channel = channel_of(priv, index);
	struct page *page = virt_to_head_page(buffer);
	struct net_device *dev = channel->napi.dev;
	struct sk_buff *skb;

	page_pool_dma_sync_for_cpu(channel->pool, page, buffer - page_address(page) + HEADROOM,
				   frame->len);
	skb = napi_build_skb(buffer, channel->truesize);
	if (!skb) {
		stack_release(priv, index, buffer);
		return false;
	}
	skb_mark_for_recycle(skb);
	skb_reserve(skb, HEADROOM);
	__skb_put(skb, frame->len);
	skb->protocol = eth_type_trans(skb, dev);
	skb_record_rx_queue(skb, index);
	if (frame->checksum_ok && dev->features & NETIF_F_RXCSUM)
		skb->ip_summed = CHECKSUM_UNNECESSARY;
	if (frame->hashed && dev->features & NETIF_F_RXHASH)
		skb_set_hash(skb, frame->hash,
			     frame->hashed_ports ? PKT_HASH_TYPE_L4 : PKT_HASH_TYPE_L3);
	if (frame->tagged)
		__vlan_hwaccel_put_tag(skb, htons(ETH_P_8021Q), frame->vlan);
	napi_gro_receive(&channel->napi, skb);
	return true;
}

static int poll_channel(struct napi_struct *napi, int budget)
{
	struct mlx5rs_netdev *priv = netdev_priv(napi->dev);
	u16 index = container_of(napi, struct channel, napi) - priv->channels;
	int frames;

	/* netpoll calls with interrupts off, where neither the pool nor the queue's lock is safe. */
	if (!budget)
		return 0;
	frames = mlx5rs_nic_poll(priv->nic, index, budget);
	if (frames < budget && napi_complete_done(napi, frames))
		mlx5rs_nic_arm(priv->nic, index);
	return frames;
}

/* Channels and upkeep */

static int stack_start(void *context, u16 index, u32 buffers, u32 buffer_bytes)
{
	unsigned int truesize = roundup_pow_of_two(SKB_HEAD_ALIGN(HEADROOM + buffer_bytes));
	struct channel *channel = channel_of(context, index);
	struct mlx5rs_netdev *priv = context;
	struct page_pool_params params = {
		.flags = PP_FLAG_DMA_MAP | PP_FLAG_DMA_SYNC_DEV,
		.order = get_order(truesize),
		.max_len = PAGE_SIZE << get_order(truesize),
		.pool_size = buffers,
		.nid = dev_to_node(priv->parent),
		.dev = priv->parent,
		.dma_dir = DMA_FROM_DEVICE,
		.napi = &channel->napi,
		.netdev = priv->dev,
	};

	channel->pool = page_pool_create(&params);
	if (IS_ERR(channel->pool))
		return PTR_ERR(channel->pool);
	channel->truesize = truesize;
	napi_enable(&channel->napi);
	return 0;
}

static void stack_pause(void *context, u16 index)
{
	struct mlx5rs_netdev *priv = context;

	stack_lock_sends(priv, index);
	if (READ_ONCE(priv->reshaping)) {
		channel_of(priv, index)->held = true;
		netif_tx_stop_queue(queue_of(priv, index));
	}
	stack_unlock_sends(priv, index);
	napi_disable(&channel_of(priv, index)->napi);
}

static void stack_finish(void *priv, u16 index)
{
	page_pool_destroy(channel_of(priv, index)->pool);
	/* Unless it is held, the queue is left to drop packets: the watchdog fires on a stopped one. */
	stack_lock_sends(priv, index);
	stack_reclaimed(priv, index, true);
	netdev_tx_reset_queue(queue_of(priv, index));
	stack_unlock_sends(priv, index);
}

static void stack_request_poll(void *priv, u16 index)
{
	local_bh_disable();
	napi_schedule(&channel_of(priv, index)->napi);
	local_bh_enable();
}

static void stack_request_service(void *context, u32 delay_ms)
{
	struct mlx5rs_netdev *priv = context;

	if (delay_ms)
		queue_delayed_work(priv->workqueue, &priv->requested_service,
				   msecs_to_jiffies(delay_ms));
	else
		mod_delayed_work(priv->workqueue, &priv->requested_service, 0);
}

static void stack_link(void *context, bool up, u32 mbps)
{
	struct mlx5rs_netdev *priv = context;

	WRITE_ONCE(priv->mbps, mbps);
	if (up)
		netif_carrier_on(priv->dev);
	else
		netif_carrier_off(priv->dev);
	netdev_info(priv->dev, "Link %s\n", up ? "up" : "down");
}

static void stack_log(void *context, bool warning, const char *message)
{
	struct mlx5rs_netdev *priv = context;

	netdev_printk(warning ? KERN_WARNING : KERN_INFO, priv->dev, "%s\n", message);
}

static const struct mlx5rs_stack stack = {
	.start = stack_start,
	.pause = stack_pause,
	.finish = stack_finish,
	.request_poll = stack_request_poll,
	.request_service = stack_request_service,
	.lock_sends = stack_lock_sends,
	.unlock_sends = stack_unlock_sends,
	.allocate = stack_allocate,
	.deliver = stack_deliver,
	.release = stack_release,
	.complete = stack_complete,
	.reclaimed = stack_reclaimed,
	.link = stack_link,
	.log = stack_log,
};

static void requested_service(struct work_struct *work)
{
	mlx5rs_nic_service(container_of(work, struct mlx5rs_netdev, requested_service.work)->nic);
}

static void periodic_service(struct work_struct *work)
{
	struct mlx5rs_netdev *priv = container_of(work, struct mlx5rs_netdev, periodic_service.work);

	mlx5rs_nic_service(priv->nic);
	queue_delayed_work(priv->workqueue, &priv->periodic_service, HZ);
}

static void update_filter(struct work_struct *work)
{
	struct mlx5rs_netdev *priv = container_of(work, struct mlx5rs_netdev, filter_work);
	struct net_device *dev = priv->dev;
	struct mlx5rs_filter filter = {};
	struct netdev_hw_addr *entry;
	u8 *addresses;

	netif_addr_lock_bh(dev);
	addresses = kmalloc_array(netdev_uc_count(dev) + netdev_mc_count(dev), ETH_ALEN,
				  GFP_ATOMIC | __GFP_NOWARN);
	filter.promiscuous = !addresses || dev->flags & IFF_PROMISC;
	filter.all_multicast = dev->flags & IFF_ALLMULTI;
	if (addresses) {
		filter.unicast = addresses;
		netdev_for_each_uc_addr(entry, dev)
			ether_addr_copy(addresses + ETH_ALEN * filter.unicast_count++, entry->addr);
		filter.multicast = addresses + ETH_ALEN * filter.unicast_count;
		netdev_for_each_mc_addr(entry, dev)
			ether_addr_copy((u8 *)filter.multicast + ETH_ALEN * filter.multicast_count++,
					entry->addr);
	}
	netif_addr_unlock_bh(dev);
	mlx5rs_nic_set_filter(priv->nic, &filter);
	kfree(addresses);
}

/* net_device_ops */

static struct mlx5rs_nic_settings settings_of(const struct net_device *dev)
{
	struct mlx5rs_nic_settings settings;

	mlx5rs_nic_get_settings(nic_of(dev), &settings);
	return settings;
}

/* For a change that may make the queues anew. */
static int reshape(struct net_device *dev, const struct mlx5rs_nic_settings *settings)
{
	struct mlx5rs_netdev *priv = netdev_priv(dev);
	int err;

	WRITE_ONCE(priv->reshaping, true);
	err = mlx5rs_nic_configure(priv->nic, settings);
	WRITE_ONCE(priv->reshaping, false);
	for (u16 index = 0; index < dev->num_tx_queues; index++) {
		stack_lock_sends(priv, index);
		if (channel_of(priv, index)->held)
			netif_tx_wake_queue(queue_of(priv, index));
		channel_of(priv, index)->held = false;
		stack_unlock_sends(priv, index);
	}
	return err;
}

static int open_interface(struct net_device *dev)
{
	netif_tx_start_all_queues(dev);
	return mlx5rs_nic_up(nic_of(dev));
}

static int stop_interface(struct net_device *dev)
{
	mlx5rs_nic_down(nic_of(dev));
	return 0;
}

static void set_rx_mode(struct net_device *dev)
{
	struct mlx5rs_netdev *priv = netdev_priv(dev);

	queue_work(priv->workqueue, &priv->filter_work);
}

static int set_mac_address(struct net_device *dev, void *address)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);
	int err = eth_prepare_mac_addr_change(dev, address);

	memcpy(settings.mac, ((struct sockaddr *)address)->sa_data, ETH_ALEN);
	err = err ?: mlx5rs_nic_configure(nic_of(dev), &settings);
	if (!err)
		eth_commit_mac_addr_change(dev, address);
	return err;
}

static int change_mtu(struct net_device *dev, int mtu)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);
	int err;

	settings.mtu = mtu;
	err = reshape(dev, &settings);
	if (!err)
		WRITE_ONCE(dev->mtu, mtu);
	return err;
}

static int set_features(struct net_device *dev, netdev_features_t features)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);

	settings.strip_vlan = features & NETIF_F_HW_VLAN_CTAG_RX;
	return mlx5rs_nic_configure(nic_of(dev), &settings);
}

static void tx_timeout(struct net_device *dev, unsigned int index)
{
	mlx5rs_nic_timed_out(nic_of(dev), index);
}

static void get_stats64(struct net_device *dev, struct rtnl_link_stats64 *stats)
{
	struct mlx5rs_nic_totals totals;

	mlx5rs_nic_get_totals(nic_of(dev), &totals);
	stats->rx_packets = totals.rx_packets;
	stats->rx_bytes = totals.rx_bytes;
	stats->rx_dropped = totals.rx_dropped;
	stats->rx_errors = totals.rx_errors;
	stats->tx_packets = totals.tx_packets;
	stats->tx_bytes = totals.tx_bytes;
	stats->tx_dropped = totals.tx_dropped;
	stats->tx_errors = totals.tx_errors;
}

static const struct net_device_ops netdev_ops = {
	.ndo_open = open_interface,
	.ndo_stop = stop_interface,
	.ndo_start_xmit = start_xmit,
	.ndo_set_rx_mode = set_rx_mode,
	.ndo_set_mac_address = set_mac_address,
	.ndo_validate_addr = eth_validate_addr,
	.ndo_change_mtu = change_mtu,
	.ndo_set_features = set_features,
	.ndo_tx_timeout = tx_timeout,
	.ndo_get_stats64 = get_stats64,
};

/* ethtool */

static const struct mlx5rs_nic_info *info_of(const struct net_device *dev)
{
	return &((struct mlx5rs_netdev *)netdev_priv(dev))->info;
}

static void get_drvinfo(struct net_device *dev, struct ethtool_drvinfo *info)
{
	strscpy(info->driver, KBUILD_MODNAME);
	snprintf(info->bus_info, sizeof(info->bus_info), "%s", dev_name(dev->dev.parent));
	snprintf(info->fw_version, sizeof(info->fw_version), "%.31s", info_of(dev)->firmware);
}

static int get_link_ksettings(struct net_device *dev, struct ethtool_link_ksettings *link)
{
	u32 mbps = READ_ONCE(((struct mlx5rs_netdev *)netdev_priv(dev))->mbps);

	link->base.speed = mbps ?: SPEED_UNKNOWN;
	link->base.duplex = mbps ? DUPLEX_FULL : DUPLEX_UNKNOWN;
	link->base.port = PORT_OTHER;
	return 0;
}

static int get_sset_count(struct net_device *dev, int set)
{
	return set == ETH_SS_STATS ? mlx5rs_nic_statistics(nic_of(dev), NULL, NULL, 0) : -EOPNOTSUPP;
}

static void get_strings(struct net_device *dev, u32 set, u8 *names)
{
	static_assert(ETH_GSTRING_LEN == 32);
	mlx5rs_nic_statistics(nic_of(dev), names, NULL, get_sset_count(dev, ETH_SS_STATS));
}

static void get_ethtool_stats(struct net_device *dev, struct ethtool_stats *stats, u64 *values)
{
	mlx5rs_nic_statistics(nic_of(dev), NULL, values, get_sset_count(dev, ETH_SS_STATS));
}

static int get_coalesce(struct net_device *dev, struct ethtool_coalesce *coalesce,
			struct kernel_ethtool_coalesce *more, struct netlink_ext_ack *extack)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);

	coalesce->rx_coalesce_usecs = settings.receive_us;
	coalesce->rx_max_coalesced_frames = settings.receive_frames;
	coalesce->tx_coalesce_usecs = settings.send_us;
	coalesce->tx_max_coalesced_frames = settings.send_frames;
	return 0;
}

static int set_coalesce(struct net_device *dev, struct ethtool_coalesce *coalesce,
			struct kernel_ethtool_coalesce *more, struct netlink_ext_ack *extack)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);

	/* Scripts for mlx5_core turn it off first, so that has to be accepted. */
	if (coalesce->use_adaptive_rx_coalesce || coalesce->use_adaptive_tx_coalesce) {
		NL_SET_ERR_MSG_MOD(extack, "there is no adaptive moderation");
		return -EOPNOTSUPP;
	}
	settings.receive_us = coalesce->rx_coalesce_usecs;
	settings.receive_frames = coalesce->rx_max_coalesced_frames;
	settings.send_us = coalesce->tx_coalesce_usecs;
	settings.send_frames = coalesce->tx_max_coalesced_frames;
	return mlx5rs_nic_configure(nic_of(dev), &settings);
}

static void get_ringparam(struct net_device *dev, struct ethtool_ringparam *rings,
			  struct kernel_ethtool_ringparam *more, struct netlink_ext_ack *extack)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);

	rings->rx_max_pending = rings->tx_max_pending = info_of(dev)->max_queue;
	rings->rx_pending = settings.receive_queue;
	rings->tx_pending = settings.send_queue;
}

static int set_ringparam(struct net_device *dev, struct ethtool_ringparam *rings,
			 struct kernel_ethtool_ringparam *more, struct netlink_ext_ack *extack)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);

	settings.receive_queue = rings->rx_pending;
	settings.send_queue = rings->tx_pending;
	return reshape(dev, &settings);
}

static void get_channels(struct net_device *dev, struct ethtool_channels *channels)
{
	channels->max_combined = info_of(dev)->max_channels;
	channels->combined_count = settings_of(dev).channels;
}

static int set_channels(struct net_device *dev, struct ethtool_channels *channels)
{
	struct mlx5rs_nic_settings old = settings_of(dev), settings = old;
	int err;

	settings.channels = channels->combined_count;
	err = reshape(dev, &settings) ?:
	      netif_set_real_num_queues(dev, settings.channels, settings.channels);
	if (err)
		reshape(dev, &old);
	return err;
}

static const struct ethtool_ops ethtool_ops = {
	.supported_coalesce_params = ETHTOOL_COALESCE_USECS | ETHTOOL_COALESCE_MAX_FRAMES |
				     ETHTOOL_COALESCE_USE_ADAPTIVE,
	.get_drvinfo = get_drvinfo,
	.get_link = ethtool_op_get_link,
	.get_link_ksettings = get_link_ksettings,
	.get_ts_info = ethtool_op_get_ts_info,
	.get_sset_count = get_sset_count,
	.get_strings = get_strings,
	.get_ethtool_stats = get_ethtool_stats,
	.get_coalesce = get_coalesce,
	.set_coalesce = set_coalesce,
	.get_ringparam = get_ringparam,
	.set_ringparam = set_ringparam,
	.get_channels = get_channels,
	.set_channels = set_channels,
};

/* DCB */

#ifdef CONFIG_DCB
#define ETS_FIELDS (MLX5RS_QOS_CLASSES | MLX5RS_QOS_SCHEDULE)
#define DCBX_MODE (DCB_CAP_DCBX_HOST | DCB_CAP_DCBX_VER_IEEE)

static int get_ets(struct net_device *dev, struct ieee_ets *ets)
{
	struct mlx5rs_qos qos;
	int err = mlx5rs_nic_qos_get(nic_of(dev), ETS_FIELDS, &qos);

	ets->ets_cap = qos.classes;
	memcpy(ets->prio_tc, qos.priority_to_class, sizeof(ets->prio_tc));
	memcpy(ets->tc_tsa, qos.algorithm, sizeof(ets->tc_tsa));
	memcpy(ets->tc_tx_bw, qos.percent, sizeof(ets->tc_tx_bw));
	return err;
}

static int set_ets(struct net_device *dev, struct ieee_ets *ets)
{
	struct mlx5rs_qos qos = {};

	memcpy(qos.priority_to_class, ets->prio_tc, sizeof(ets->prio_tc));
	memcpy(qos.algorithm, ets->tc_tsa, sizeof(ets->tc_tsa));
	memcpy(qos.percent, ets->tc_tx_bw, sizeof(ets->tc_tx_bw));
	return mlx5rs_nic_qos_set(nic_of(dev), ETS_FIELDS, &qos);
}

static int get_maxrate(struct net_device *dev, struct ieee_maxrate *rates)
{
	struct mlx5rs_qos qos;
	int err = mlx5rs_nic_qos_get(nic_of(dev), MLX5RS_QOS_RATES, &qos);

	memcpy(rates->tc_maxrate, qos.max_kbps, sizeof(qos.max_kbps));
	return err;
}

static int set_maxrate(struct net_device *dev, struct ieee_maxrate *rates)
{
	struct mlx5rs_qos qos = {};

	memcpy(qos.max_kbps, rates->tc_maxrate, sizeof(qos.max_kbps));
	return mlx5rs_nic_qos_set(nic_of(dev), MLX5RS_QOS_RATES, &qos);
}

static int get_pfc(struct net_device *dev, struct ieee_pfc *pfc)
{
	struct mlx5rs_qos qos;
	int err = mlx5rs_nic_qos_get(nic_of(dev), MLX5RS_QOS_PFC, &qos);

	pfc->pfc_cap = qos.classes;
	pfc->pfc_en = qos.pfc_tx & qos.pfc_rx;
	return err;
}

static int set_pfc(struct net_device *dev, struct ieee_pfc *pfc)
{
	struct mlx5rs_qos qos = { .pfc_tx = pfc->pfc_en, .pfc_rx = pfc->pfc_en };

	return mlx5rs_nic_qos_set(nic_of(dev), MLX5RS_QOS_PFC, &qos);
}

/* Edits the kernel's application table, and gives the card the result. */
static int edit_apps(struct net_device *dev, struct dcb_app *app,
		     int (*edit)(struct net_device *, struct dcb_app *),
		     int (*undo)(struct net_device *, struct dcb_app *))
{
	struct dcb_ieee_app_dscp_map table;
	int err;

	if (app->selector != IEEE_8021QAZ_APP_SEL_DSCP)
		return -EOPNOTSUPP;
	if (app->protocol >= ARRAY_SIZE(table.map) || app->priority >= IEEE_8021Q_MAX_PRIORITIES)
		return -EINVAL;
	err = edit(dev, app);
	if (err)
		return err;
	dcb_ieee_getapp_dscp_prio_mask_map(dev, &table);
	err = mlx5rs_nic_set_dscp_table(nic_of(dev), table.map);
	if (err)
		undo(dev, app);
	return err;
}

static int add_app(struct net_device *dev, struct dcb_app *app)
{
	return edit_apps(dev, app, dcb_ieee_setapp, dcb_ieee_delapp);
}

static int delete_app(struct net_device *dev, struct dcb_app *app)
{
	return edit_apps(dev, app, dcb_ieee_delapp, dcb_ieee_setapp);
}

/* The port keeps its settings when no driver has it, and the table has to show them. */
static void import_apps(struct net_device *dev)
{
	struct dcb_app app = { .selector = IEEE_8021QAZ_APP_SEL_DSCP };
	struct mlx5rs_qos qos;

	if (mlx5rs_nic_qos_get(nic_of(dev), MLX5RS_QOS_TRUST | MLX5RS_QOS_DSCP, &qos) ||
	    qos.trust == MLX5RS_TRUST_PCP)
		return;
	for (; app.protocol < ARRAY_SIZE(qos.dscp_to_priority); app.protocol++) {
		app.priority = qos.dscp_to_priority[app.protocol];
		dcb_ieee_setapp(dev, &app);
	}
}

static u8 get_dcbx(struct net_device *dev)
{
	return DCBX_MODE;
}

static u8 set_dcbx(struct net_device *dev, u8 mode)
{
	return mode != DCBX_MODE;
}

static const struct dcbnl_rtnl_ops dcbnl_ops = {
	.ieee_getets = get_ets,
	.ieee_setets = set_ets,
	.ieee_getmaxrate = get_maxrate,
	.ieee_setmaxrate = set_maxrate,
	.ieee_getpfc = get_pfc,
	.ieee_setpfc = set_pfc,
	.ieee_setapp = add_app,
	.ieee_delapp = delete_app,
	.getdcbx = get_dcbx,
	.setdcbx = set_dcbx,
};
#endif

/* debugfs: writing a traffic class runs the RDMA self-test, and reading gives its report. */

static ssize_t run_self_test(struct file *file, const char __user *text, size_t len, loff_t *at)
{
	struct mlx5rs_netdev *priv = file->private_data;
	u8 traffic_class;
	int err;

	err = kstrtou8_from_user(text, len, 0, &traffic_class);
	if (err)
		return err;
	guard(mutex)(&priv->report_lock);
	err = mlx5rs_device_self_test(priv->card, traffic_class, priv->report, sizeof(priv->report));
	return err ?: len;
}

static ssize_t read_report(struct file *file, char __user *text, size_t len, loff_t *at)
{
	struct mlx5rs_netdev *priv = file->private_data;
	char line[sizeof(priv->report) + 1];

	guard(mutex)(&priv->report_lock);
	return simple_read_from_buffer(text, len, at, line,
				       scnprintf(line, sizeof(line), "%s\n", priv->report));
}

static const struct file_operations self_test_operations = {
	.owner = THIS_MODULE,
	.open = simple_open,
	.read = read_report,
	.write = run_self_test,
};

/* For the PCI half */

unsigned int mlx5rs_netdev_vectors(void)
{
	return 1 + min(num_online_cpus(), MAX_CHANNELS);
}

struct mlx5rs_netdev *mlx5rs_netdev_alloc(struct device *parent, const struct mlx5rs_device *card,
					  unsigned int vectors)
{
	unsigned int channels = vectors - 1;
	struct mlx5rs_netdev *priv;
	struct net_device *dev;
	u8 rss_key[40];
	int err;

	dev = alloc_etherdev_mq(struct_size(priv, channels, channels), channels);
	if (!dev)
		return ERR_PTR(-ENOMEM);
	SET_NETDEV_DEV(dev, parent);
	priv = netdev_priv(dev);
	priv->dev = dev;
	priv->parent = parent;
	priv->card = card;
	INIT_DELAYED_WORK(&priv->periodic_service, periodic_service);
	INIT_DELAYED_WORK(&priv->requested_service, requested_service);
	INIT_WORK(&priv->filter_work, update_filter);
	mutex_init(&priv->report_lock);
	strscpy(priv->report, "not run");
	for (unsigned int i = 0; i < channels; i++)
		netif_napi_add(dev, &priv->channels[i].napi, poll_channel);

	get_random_bytes(rss_key, sizeof(rss_key));
	priv->workqueue = alloc_ordered_workqueue(KBUILD_MODNAME, 0);
	err = priv->workqueue ? mlx5rs_nic_create(card, &stack, priv, channels, rss_key, &priv->nic) :
				-ENOMEM;
	if (err) {
		mlx5rs_netdev_free(priv);
		return ERR_PTR(err);
	}
	return priv;
}

void mlx5rs_netdev_interrupt(struct mlx5rs_netdev *priv, unsigned int vector)
{
	if (vector)
		napi_schedule(&priv->channels[vector - 1].napi);
	else if (mlx5rs_device_interrupt(priv->card))
		stack_request_service(priv, 0);
}

static void describe(struct net_device *dev, const struct mlx5rs_nic_info *info)
{
	struct mlx5rs_nic_settings settings = settings_of(dev);

	eth_hw_addr_set(dev, settings.mac);
	if (!ether_addr_equal_unaligned(settings.mac, info->permanent_mac))
		dev->addr_assign_type = NET_ADDR_RANDOM;
	dev->mtu = settings.mtu;
	dev->max_mtu = info->max_mtu;
	dev->netdev_ops = &netdev_ops;
	dev->ethtool_ops = &ethtool_ops;
#ifdef CONFIG_DCB
	dev->dcbnl_ops = &dcbnl_ops;
#endif
	dev->watchdog_timeo = 15 * HZ;
	dev->priv_flags |= IFF_UNICAST_FLT | IFF_LIVE_ADDR_CHANGE;
	/* Each packet in flight needs its own skb->cb. */
	dev->priv_flags &= ~IFF_TX_SKB_SHARING;

	dev->vlan_features = NETIF_F_SG | NETIF_F_RXHASH;
	if (info->checksums)
		dev->vlan_features |= NETIF_F_IP_CSUM | NETIF_F_IPV6_CSUM | NETIF_F_RXCSUM;
	if (info->checksums && info->max_lso_bytes) {
		dev->vlan_features |= NETIF_F_TSO | NETIF_F_TSO6;
		netif_set_tso_max_size(dev, min(info->max_lso_bytes, GSO_LEGACY_MAX_SIZE));
	}
	dev->hw_features = dev->vlan_features | NETIF_F_HW_VLAN_CTAG_TX;
	if (info->strips_vlan)
		dev->hw_features |= NETIF_F_HW_VLAN_CTAG_RX;
	dev->features = dev->hw_features | NETIF_F_HIGHDMA;
	netif_carrier_off(dev);
}

static void stop_upkeep(struct mlx5rs_netdev *priv)
{
	disable_delayed_work_sync(&priv->periodic_service);
	disable_delayed_work_sync(&priv->requested_service);
	disable_work_sync(&priv->filter_work);
}

int mlx5rs_netdev_register(struct mlx5rs_netdev *priv)
{
	char name[48];
	int err;

	/* An event may have come before its handler did. */
	mlx5rs_device_interrupt(priv->card);
	err = mlx5rs_nic_start(priv->nic, &priv->info);
	if (err)
		return err;
	describe(priv->dev, &priv->info);
	err = register_netdev(priv->dev);
	if (err) {
		mlx5rs_nic_stop(priv->nic);
		return err;
	}
#ifdef CONFIG_DCB
	import_apps(priv->dev);
#endif
	queue_delayed_work(priv->workqueue, &priv->periodic_service, HZ);
	snprintf(name, sizeof(name), KBUILD_MODNAME "-%s", dev_name(priv->parent));
	priv->debugfs = debugfs_create_dir(name, NULL);
	debugfs_create_file("rdma_self_test", 0600, priv->debugfs, priv, &self_test_operations);
	netdev_info(priv->dev, "firmware %s, %u channels\n", priv->info.firmware,
		    priv->info.max_channels);
	return 0;
}

void mlx5rs_netdev_unregister(struct mlx5rs_netdev *priv)
{
	debugfs_remove(priv->debugfs);
	stop_upkeep(priv);
	unregister_netdev(priv->dev);
	mlx5rs_nic_stop(priv->nic);
}

void mlx5rs_netdev_free(struct mlx5rs_netdev *priv)
{
	stop_upkeep(priv);
	if (priv->nic)
		mlx5rs_nic_free(priv->nic);
	if (priv->workqueue)
		destroy_workqueue(priv->workqueue);
	free_netdev(priv->dev);
}
