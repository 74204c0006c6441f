import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Arrays;
import java.util.List;
import org.apache.ignite.Ignite;
import org.apache.ignite.IgniteDataStreamer;
import org.apache.ignite.Ignition;
import org.apache.ignite.cache.CacheMode;
import org.apache.ignite.cache.affinity.rendezvous.RendezvousAffinityFunction;
import org.apache.ignite.cluster.ClusterState;
import org.apache.ignite.configuration.*;
import org.apache.ignite.spi.discovery.tcp.TcpDiscoverySpi;
import org.apache.ignite.spi.discovery.tcp.ipfinder.vm.TcpDiscoveryVmIpFinder;
import org.apache.ignite.ssl.SslContextFactory;

/** A server node. Arguments: its folder, its address, the first node's, and perhaps a key store. */
public class Node {
    static final long MEGABYTE = 1 << 20;

    public static void main(String[] arguments) throws Exception {
        Ignite ignite = Ignition.start(configuration(arguments));
        ignite.cluster().state(ClusterState.ACTIVE);
        System.out.println("answer: null");
        BufferedReader orders = new BufferedReader(new InputStreamReader(System.in));
        for (String order; (order = orders.readLine()) != null; ) {
            String[] words = order.split(" ");
            if (words[0].equals("fill")) {
                fill(ignite, words[1], Integer.parseInt(words[2]), words[3]);
            }
            int[] own = ignite.affinity(words[1]).primaryPartitions(ignite.cluster().localNode());
            System.out.println("answer: " + Arrays.toString(own));
        }
        Runtime.getRuntime().halt(0);
    }

    static IgniteConfiguration configuration(String[] arguments) {
        boolean isGuarded = arguments.length > 3;
        // Thin clients get in by loopback only, so no worker can have asked another host's node.
        var clients = new ClientConnectorConfiguration().setHost("127.0.0.1");
        if (isGuarded) {
            var tls = new SslContextFactory();
            tls.setKeyStoreFilePath(arguments[3]);
            tls.setKeyStorePassword("secret".toCharArray());
            tls.setTrustStoreFilePath(arguments[3]);
            tls.setTrustStorePassword("secret".toCharArray());
            clients.setSslEnabled(true).setSslClientAuth(true);
            clients.setUseIgniteSslContextFactory(false).setSslContextFactory(tls);
        }
        var region = new DataRegionConfiguration()
            .setInitialSize(20 * MEGABYTE)
            .setMaxSize(100 * MEGABYTE)
            .setPersistenceEnabled(isGuarded);  // logins need it
        var storage = new DataStorageConfiguration()
            .setDefaultDataRegionConfiguration(region)
            .setWalMode(WALMode.NONE);
        var peers = new TcpDiscoveryVmIpFinder().setAddresses(List.of(arguments[2] + ":47500"));
        return new IgniteConfiguration()
            .setWorkDirectory(arguments[0])
            .setLocalHost(arguments[1])
            .setDiscoverySpi(new TcpDiscoverySpi().setIpFinder(peers))
            .setConnectorConfiguration(null)
            .setClientConnectorConfiguration(clients)
            .setDataStorageConfiguration(storage)
            .setAuthenticationEnabled(isGuarded);
    }

    static void fill(Ignite ignite, String name, int rows, String backups) {
        var cache = new CacheConfiguration<Integer, Object>(name)
            .setAffinity(new RendezvousAffinityFunction(false, 64));
        if (backups.equals("all")) {
            cache.setCacheMode(CacheMode.REPLICATED);
        } else {
            cache.setBackups(Integer.parseInt(backups));
        }
        ignite.createCache(cache);
        try (IgniteDataStreamer<Integer, Object> streamer = ignite.dataStreamer(name)) {
            streamer.keepBinary(true);
            for (int key = 0; key < rows; key++) {
                streamer.addData(key, ignite.binary().builder("Row")
                    .setField("part", ignite.affinity(name).partition(key))
                    .setField("x", new float[] {key, 0.5f})
                    .setField("label", "é" + key)
                    .setField("image", new byte[] {0, (byte) 255})
                    .setField("seen", new java.sql.Timestamp(0))
                    .build());
            }
        }
    }
}
